"""After all reductions, replicas over DP, CP and the pipeline must be equal, bit for bit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...patching.exchange import extremes, gather
from ..diagnoses import Diagnosis, Observation
from ..history import History
from ..parameters import ParamInfo
from ..process_groups import has_peers
from ..sampling import digests

_ID, _WEIGHTS, _GRADIENT, _RANGE, _IS_NONZERO, _IS_FINITE = _COLUMNS = range(6)
_LOW_BITS = 2**31 - 1

Bounds = tuple[NDArray[np.int32], NDArray[np.int32]]


def summarise(rows: NDArray[Any]) -> NDArray[np.int32]:
    """A few integers for each parameter, which replicas must have alike."""
    summary = np.zeros((len(rows), len(_COLUMNS)), np.int32)
    summary[:, _ID] = (rows["id"] ^ rows["size"].astype(np.uint64)) & np.uint64(_LOW_BITS)
    summary[:, _WEIGHTS] = digests(rows["weights"])
    summary[:, _GRADIENT] = digests(rows["after"])
    summary[:, _RANGE] = (rows["start"] * 1_000_003 + rows["stop"]) & _LOW_BITS
    summary[:, _IS_NONZERO] = rows["after"].any(1)
    summary[:, _IS_FINITE] = np.isfinite(rows["after"]).all(1)
    return summary


def over_group(group: Any, summary: NDArray[np.int32]) -> Bounds | None:
    return extremes(group, summary) if has_peers(group) else None


def over_stages(group: Any, tied: NDArray[np.int32]) -> Bounds | None:
    """Over the whole pipeline, not Megatron's embedding group: that may be what is wrong."""
    every = np.frombuffer(b"".join(gather(group, tied.tobytes())), np.int32)
    if not len(tied):
        return None
    every = every.reshape(-1, len(_COLUMNS)).copy()
    every[:, _ID] = 0  # the copies have different names
    return every.min(0)[None].repeat(len(tied), 0), every.max(0)[None].repeat(len(tied), 0)


def judge(
    label: str, params: Sequence[ParamInfo], bounds: Bounds, history: History, *, share_range: bool
) -> Iterator[Observation]:
    """`share_range`: whether the ranks should keep the same part of a scattered gradient."""
    least, greatest = bounds
    differs = least != greatest
    if differs[:, _ID].any():
        yield Observation(Diagnosis.OTHER_PARAMETERS.name, detail=label)
        return
    judged = history.judged(label)
    columns = (
        differs[:, _WEIGHTS],
        differs[:, _GRADIENT],
        differs[:, _RANGE],
        greatest[:, _IS_NONZERO],
        least[:, _IS_FINITE],
    )
    for param, weights, gradient, ranges, is_nonzero, is_finite in zip(
        params, *(column.tolist() for column in columns), strict=True
    ):
        if weights:
            yield param.observe(Diagnosis.WEIGHTS_DIFFER, label)
        if param.is_scattered and not share_range:
            continue  # no other rank has these elements of the gradient
        if ranges:
            yield param.observe(Diagnosis.OTHER_RANGES, label)
        elif is_finite and is_nonzero:
            judged.add(param.key)
            if gradient:
                yield param.observe(Diagnosis.GRADIENTS_DIFFER, label)
        elif param.owned and param.key not in judged:
            yield param.observe(Diagnosis.ZERO if is_finite else Diagnosis.NOT_FINITE)
