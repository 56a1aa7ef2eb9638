"""After all reductions, replicas over DP, CP and the pipeline must be equal, bit for bit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..patching.exchange import extremes, gather
from .causes import Cause, Note
from .inventory import Entry
from .memory import Memory
from .sketch import digests

_ID, _WEIGHTS, _GRADIENT, _RANGE, _IS_NONZERO, _IS_FINITE = _COLUMNS = range(6)
_LOW_BITS = 2**31 - 1

Bounds = tuple[NDArray[np.int32], NDArray[np.int32]]


def summary(rows: NDArray[Any]) -> NDArray[np.int32]:
    table = np.zeros((len(rows), len(_COLUMNS)), np.int32)
    table[:, _ID] = (rows["id"] ^ rows["size"].astype(np.uint64)) & np.uint64(_LOW_BITS)
    table[:, _WEIGHTS] = digests(rows["weights"])
    table[:, _GRADIENT] = digests(rows["after"])
    table[:, _RANGE] = (rows["start"] * 1_000_003 + rows["stop"]) & _LOW_BITS
    table[:, _IS_NONZERO] = rows["after"].any(1)
    table[:, _IS_FINITE] = np.isfinite(rows["after"]).all(1)
    return table


def over_group(group: Any, table: NDArray[np.int32]) -> Bounds | None:
    return None if group is None or group.size() == 1 else extremes(group, table)


def over_stages(group: Any, tied: NDArray[np.int32]) -> Bounds | None:
    """Over the whole pipeline, not Megatron's embedding group: that may be what is wrong."""
    every = np.frombuffer(b"".join(gather(group, tied.tobytes())), np.int32)
    if not len(tied):
        return None
    every = every.reshape(-1, len(_COLUMNS)).copy()
    every[:, _ID] = 0  # the copies have different names
    return every.min(0)[None].repeat(len(tied), 0), every.max(0)[None].repeat(len(tied), 0)


def judge(
    label: str, entries: Sequence[Entry], bounds: Bounds, memory: Memory, *, share_range: bool
) -> Iterator[Note]:
    """`share_range`: whether the ranks should keep the same part of a scattered gradient."""
    least, greatest = bounds
    differs = least != greatest
    if differs[:, _ID].any():
        yield Note(Cause.OTHER_PARAMETERS.name, detail=label)
        return
    judged = memory.judged(label)
    columns = (
        differs[:, _WEIGHTS],
        differs[:, _GRADIENT],
        differs[:, _RANGE],
        greatest[:, _IS_NONZERO],
        least[:, _IS_FINITE],
    )
    for entry, weights, gradient, ranges, is_nonzero, is_finite in zip(
        entries, *(column.tolist() for column in columns), strict=True
    ):
        if weights:
            yield entry.note(Cause.WEIGHTS_DIFFER, label)
        if entry.is_scattered and not share_range:
            continue  # no other rank has these elements of the gradient
        if ranges:
            yield entry.note(Cause.OTHER_RANGES, label)
        elif is_finite and is_nonzero:
            judged.add(entry.key)
            if gradient:
                yield entry.note(Cause.GRADIENTS_DIFFER, label)
        elif entry.kept and entry.key not in judged:
            yield entry.note(Cause.ZERO if is_finite else Cause.NOT_FINITE)
