"""Hold each gradient, complete or partial, against what the TP reduction did with it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..frameworks.megatron.sync import Sync, has_policy, is_pinned
from .causes import Cause, Note
from .evidence import Gradient, Gradients, compare_gradients, compare_weights, observed_reduction
from .inventory import Entry
from .memory import Kind, Memory
from .patterns import in_any_layer
from .table import Peers

_FAULTS = {
    (Gradient.COMPLETE, Sync.SUM): Cause.COMPLETE_BUT_SUMMED,
    (Gradient.PARTIAL, Sync.NONE): Cause.PARTIAL_BUT_UNREDUCED,
    (Gradient.PARTIAL, Sync.AVERAGE): Cause.PARTIAL_BUT_AVERAGED,
}
_UNDECIDED = {
    Gradient.CLOSE: Cause.CLOSE,
    Gradient.ZERO: Cause.ZERO,
    Gradient.NOT_FINITE: Cause.NOT_FINITE,
}
# What to say where the evidence does not show the usual remedy to be right.
_WITHOUT_REMEDY = {
    Cause.PARTIAL_BUT_UNREDUCED: Cause.ALIKE_BUT_UNREDUCED,
    Cause.PARTIAL_BUT_AVERAGED: Cause.ALIKE_BUT_AVERAGED,
}
_MOST_IN_COMMON = 0.35  # twice what chance gives 32 samples
_STATES = tuple(Gradient)


class _Facts(NamedTuple):
    """About one parameter, over the peers."""

    entry: Entry
    reduction: Sync
    gradient: Gradient
    spread: float
    is_weak: bool
    is_partly_complete: bool
    is_only_parts: bool
    is_everywhere: bool
    sizes_differ: bool
    ranges_differ: bool
    weights_differ: bool
    weights_vary: bool
    ends_equal: bool


def judge(
    peers: Peers,
    entries: Sequence[Entry],
    reductions: Sequence[Sync],
    gathered: tuple[NDArray[Any], NDArray[np.bool_]],
    memory: Memory,
) -> Iterator[Note]:
    judged = memory.judged("TP")
    for facts in _facts(entries, reductions, *gathered):
        entry = facts.entry
        if not facts.is_everywhere:
            yield entry.note(Cause.NOT_ON_ALL_RANKS)
            continue
        kind = memory.kinds.get(entry.key)
        if kind is None:
            kind, cause = _classify(facts, peers)
            if kind:
                memory.kinds[entry.key] = kind
            if cause is Cause.SHARD_OR_REPLICA:
                memory.lasting.append(entry.note(cause))
            elif cause is Cause.WEIGHTS_DIFFER:
                yield entry.note(cause, peers.label)
            elif cause:
                yield entry.note(cause, measure=facts.spread)
        if kind is Kind.SHARD:
            yield from judge_shards([(entry, facts.reduction)], memory)
        elif kind is not Kind.UNKNOWABLE:
            yield from _judge_reduction(facts, peers, memory, judged)


def judge_shards(shards: Iterable[tuple[Entry, Sync]], memory: Memory) -> Iterator[Note]:
    shard, unreduced = Kind.SHARD, Sync.NONE  # an enum's member is slow to look up
    for entry, reduction in shards:
        memory.kinds[entry.key] = shard
        if reduction is not unreduced:
            yield entry.note(Cause.SHARDS_REDUCED)


def _facts(
    entries: Sequence[Entry], tagged: Sequence[Sync], rows: NDArray[Any], everywhere: NDArray[Any]
) -> Iterator[_Facts]:
    before, after = rows["before"], rows["after"]
    ends_equal = (after == after[0]).all((0, 2))
    reductions = list(tagged)
    # A patch or a launcher may reduce what the tags leave alone. The effect shows how.
    for row in np.flatnonzero(ends_equal & (before != after).any((0, 2))):
        if reductions[row] is Sync.NONE:
            reductions[row] = observed_reduction(before[:, row], after[:, row]) or Sync.NONE
    gradients = compare_gradients(
        before, np.array([each is Sync.NONE for each in reductions], bool)
    )
    weights_differ, weights_vary = compare_weights(rows["weights"], rows["weight_count"][0])
    columns = (
        gradients.spread,
        gradients.is_weak,
        gradients.is_partly_complete,
        _are_only_parts(entries, gradients, reductions),
        everywhere,
        _differs(rows["size"]),
        _differs(rows["start"]) | _differs(rows["stop"]),
        weights_differ & (rows["weight_count"] > 0).all(0),
        weights_vary,
        ends_equal | ~np.isfinite(after).all((0, 2)),
    )
    states = [_STATES[state] for state in gradients.state.tolist()]
    found = zip(entries, reductions, states, *(each.tolist() for each in columns), strict=True)
    return map(_Facts._make, found)


def _are_only_parts(
    entries: Sequence[Entry], gradients: Gradients, reductions: Sequence[Sync]
) -> NDArray[np.bool_]:
    """Whether the ranks' gradients have nothing in common, which a sum would count again.

    One tensor's samples are few, so the same parameter of every layer is taken together.
    """
    alike: dict[str, list[int]] = {}
    for row in np.flatnonzero(gradients.state == Gradient.PARTIAL).tolist():
        if reductions[row] is not Sync.SUM or is_pinned(entries[row].parameter):
            alike.setdefault(in_any_layer(entries[row].key[1]), []).append(row)
    found = np.zeros(len(entries), bool)
    for rows in alike.values():
        in_common = gradients.in_common[rows]
        found[rows] = (in_common.mean() < _MOST_IN_COMMON) & (in_common < 1)
    return found


def _differs(column: NDArray[Any]) -> NDArray[np.bool_]:
    differs: NDArray[np.bool_] = (column != column[0]).any(0)
    return differs


def _classify(facts: _Facts, peers: Peers) -> tuple[Kind | None, Cause | None]:
    """Shard or replica? The layer knows best, then the values, and last Megatron's tag."""
    entry = facts.entry
    is_copy = peers.hold_copies or entry.is_shard is False
    if facts.sizes_differ:
        return Kind.SHARD, None
    is_tagged = getattr(entry.parameter, "tensor_model_parallel", False)
    is_reduced = facts.reduction is not Sync.NONE
    gradient = None if facts.ranges_differ else facts.gradient
    is_complete = gradient is Gradient.COMPLETE and not facts.is_weak
    if facts.weights_differ:
        if is_copy or (is_reduced and not is_tagged and not entry.in_experts):
            return Kind.REPLICA, Cause.WEIGHTS_DIFFER
        # Kernels that are not deterministic move replicas apart, but keep their gradients close.
        has_drifted = not is_tagged and (is_complete or gradient is Gradient.CLOSE)
        return Kind.REPLICA if has_drifted else Kind.SHARD, None

    if is_copy or is_reduced or is_complete:
        return Kind.REPLICA, None
    if not is_tagged and (facts.weights_vary or has_policy(entry.parameter)):
        return Kind.REPLICA, None
    if gradient is not Gradient.PARTIAL:
        return (Kind.REPLICA if gradient is Gradient.COMPLETE and not is_tagged else None), None
    if not is_tagged:
        cause = Cause.NO_TAG_AT_ALL if facts.is_only_parts else Cause.ALIKE_WITHOUT_A_TAG
        return Kind.UNKNOWABLE, cause
    return (Kind.UNKNOWABLE, Cause.SHARD_OR_REPLICA) if facts.weights_vary else (Kind.SHARD, None)


def _judge_reduction(facts: _Facts, peers: Peers, memory: Memory, judged: set[Any]) -> list[Note]:
    entry = facts.entry
    if facts.ranges_differ:
        return [entry.note(Cause.OTHER_RANGES, peers.label)]
    if not entry.kept:
        return []  # another DP rank has it
    if facts.reduction is not Sync.NONE and not facts.ends_equal:
        return [entry.note(Cause.GRADIENTS_DIFFER, peers.label)]
    is_summed = facts.reduction is Sync.SUM
    if is_summed and facts.is_partly_complete:
        judged.add(entry.key)
        return [entry.note(Cause.PARTLY_COMPLETE_BUT_SUMMED, str(peers.size))]
    if undecided := _UNDECIDED.get(facts.gradient):
        return [] if entry.key in judged else [entry.note(undecided)]
    cause = _FAULTS.get((facts.gradient, facts.reduction))
    if cause is None and is_summed and is_pinned(entry.parameter) and not facts.is_only_parts:
        return [entry.note(Cause.SUMMED_AS_ASKED)]
    if cause is None:
        judged.add(entry.key)
        memory.suspicions.pop(entry.key, None)
        return []
    if cause is Cause.PARTIAL_BUT_UNREDUCED and facts.ends_equal:
        return [entry.note(Cause.OTHER_REDUCTION)]
    if facts.is_weak and not memory.confirms(entry, cause):
        return [entry.note(Cause.SEEN_ONCE)]
    judged.add(entry.key)
    if cause is Cause.PARTIAL_BUT_UNREDUCED and peers.hold_copies:
        cause = Cause.EXPERTS_UNREDUCED
    elif facts.gradient is Gradient.PARTIAL and not facts.is_only_parts:
        cause = _WITHOUT_REMEDY[cause]
    return [entry.note(cause, str(peers.size), facts.spread)]
