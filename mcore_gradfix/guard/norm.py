"""The gradient norm must count each distinct element once. The optimizer tells what it counts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.megatron.optimizers import parameters_and_copies
from .causes import Cause, Note
from .inventory import Entry
from .memory import Kind, Memory
from .table import Peers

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
    peers: Peers,
    entries: Sequence[Entry],
    gathered: tuple[NDArray[Any], NDArray[np.bool_]],
    memory: Memory,
) -> Iterator[Note]:
    rows, everywhere = gathered
    columns = (everywhere, rows["is_held"].sum(0), rows["is_counted"].sum(0))
    ranks = peers.size
    for entry, is_everywhere, held, counted in zip(
        entries, *(column.tolist() for column in columns), strict=True
    ):
        kind = Kind.SHARD if ranks == 1 else memory.kinds.get(entry.key)
        if not is_everywhere:
            yield entry.note(Cause.NOT_ON_ALL_RANKS)
        elif kind is Kind.UNKNOWABLE or not (held or entry.kept):
            continue  # said already, or another DP rank has it
        elif held < ranks:
            yield entry.note(Cause.NOT_OPTIMIZED, "the optimizer has no gradient for them")
        elif not counted and entry.is_tied:
            continue  # another stage's turn
        elif not counted and getattr(entry.parameter, "shared", False):
            yield entry.note(Cause.NOT_OPTIMIZED, "they are marked as shared with an unknown rank")
        elif not counted:
            yield entry.note(Cause.NORM_SKIPS_ELEMENTS, _uncounted(entry))
        elif kind is None:
            yield entry.note(Cause.NORM_UNDECIDED)
        elif kind is Kind.REPLICA and counted > 1:
            yield entry.note(Cause.NORM_COUNTS_REPLICAS, f"{counted} {peers.label}")
        elif kind is Kind.SHARD and counted < ranks:
            detail = f"the weights differ between {ranks} {peers.label}, of which {counted} counted"
            yield entry.note(Cause.NORM_SKIPS_ELEMENTS, detail)


def _uncounted(entry: Entry) -> str:
    if entry.in_experts:
        return "some ranks leave out experts that no other rank counts for them"
    return "no rank counts them"


def judge_tied(tied: Sequence[Entry], stages: Sequence[bytes]) -> Iterator[Note]:
    """`stages` has, for each copy that an optimizer holds, a byte saying whether it is counted."""
    copies = b"".join(stages)
    for entry in tied if len(copies) > 1 else ():
        if sum(copies) > 1:
            yield entry.note(Cause.NORM_COUNTS_REPLICAS, f"{sum(copies)} pipeline stages")
        elif not sum(copies):
            yield entry.note(Cause.NORM_SKIPS_ELEMENTS, "no pipeline stage counts its tied copy")
