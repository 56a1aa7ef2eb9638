"""The gradient norm must count each distinct element once. The optimizer tells what it counts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...frameworks.megatron.optimizers import parameters_and_copies
from ..diagnoses import Diagnosis, Observation
from ..history import History, Placement
from ..parameters import ParamInfo
from ..process_groups import Gathered, PeerGroup

ROW = np.dtype([("id", np.uint64), ("is_held", np.bool_), ("is_counted", np.bool_)])


def counted_by(optimizer: Any) -> dict[int, bool]:
    """By the id of each model parameter that has a gradient in this rank's optimizer."""
    if hasattr(optimizer, "chained_optimizers"):
        members = map(counted_by, optimizer.chained_optimizers)
        return {key: counted for member in members for key, counted in member.items()}
    stepped = optimizer.get_parameters()
    if not stepped:
        return {}
    if hasattr(optimizer, "_filter_grads_for_norm"):  # from 0.19, with norms apart for some
        gradients = optimizer._filter_grads_for_norm(stepped)
    else:
        gradients = optimizer.get_main_grads_for_grad_norm()
    counted = set(map(id, gradients))
    originals = {id(copy): id(original) for original, copy in parameters_and_copies(optimizer)}
    found = {}
    for copy in stepped:
        gradient = vars(copy).get("decoupled_grad")
        if gradient is not None or (gradient := copy.grad) is not None:
            found[originals.get(id(copy), id(copy))] = id(gradient) in counted
    return found


def judge(
    peers: PeerGroup, params: Sequence[ParamInfo], gathered: Gathered, history: History
) -> Iterator[Observation]:
    rows, everywhere = gathered
    columns = (everywhere, rows["is_held"].sum(0), rows["is_counted"].sum(0))
    ranks = peers.size
    for param, is_everywhere, held, counted in zip(
        params, *(column.tolist() for column in columns), strict=True
    ):
        placement = Placement.SHARD if ranks == 1 else history.placements.get(param.key)
        if not is_everywhere:
            yield param.observe(Diagnosis.NOT_ON_ALL_RANKS)
        elif placement is Placement.UNKNOWABLE or not (held or param.owned):
            continue  # said already, or another DP rank has it
        elif held < ranks:
            yield param.observe(Diagnosis.NOT_OPTIMIZED, "the optimizer has no gradient for them")
        elif not counted and param.is_tied:
            continue  # another stage's turn
        elif not counted and getattr(param.parameter, "shared", False):
            yield param.observe(
                Diagnosis.NOT_OPTIMIZED, "they are marked as shared with an unknown rank"
            )
        elif not counted:
            yield param.observe(Diagnosis.NORM_SKIPS_ELEMENTS, _uncounted(param))
        elif placement is None:
            yield param.observe(Diagnosis.NORM_UNDECIDED)
        elif placement is Placement.REPLICA and counted > 1:
            yield param.observe(Diagnosis.NORM_COUNTS_REPLICAS, f"{counted} {peers.label}")
        elif placement is Placement.SHARD and counted < ranks:
            detail = f"the weights differ between {ranks} {peers.label}, of which {counted} counted"
            yield param.observe(Diagnosis.NORM_SKIPS_ELEMENTS, detail)


def _uncounted(param: ParamInfo) -> str:
    if param.in_experts:
        return "some ranks leave out experts that no other rank counts for them"
    return "no rank counts them"


def judge_tied(tied: Sequence[ParamInfo], stages: Sequence[bytes]) -> Iterator[Observation]:
    """`stages` has, for each copy that an optimizer holds, a byte saying whether it is counted."""
    copies = b"".join(stages)
    for param in tied if len(copies) > 1 else ():
        if sum(copies) > 1:
            yield param.observe(Diagnosis.NORM_COUNTS_REPLICAS, f"{sum(copies)} pipeline stages")
        elif not sum(copies):
            yield param.observe(
                Diagnosis.NORM_SKIPS_ELEMENTS, "no pipeline stage counts its tied copy"
            )
