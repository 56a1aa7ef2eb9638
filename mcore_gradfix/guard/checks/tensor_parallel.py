"""Hold each gradient, complete or partial, against what the TP reduction did with it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...frameworks.megatron.sync import Sync, has_policy, is_pinned
from ..diagnoses import Diagnosis, Observation
from ..history import History, Placement
from ..parameters import ParamInfo
from ..process_groups import Gathered, PeerGroup
from ..sync_patterns import in_any_layer
from .rank_statistics import (
    GradientState,
    GradientStatistics,
    compare_gradients,
    compare_weights,
    observed_reduction,
)

_FAULTS = {
    (GradientState.COMPLETE, Sync.SUM): Diagnosis.COMPLETE_BUT_SUMMED,
    (GradientState.PARTIAL, Sync.NONE): Diagnosis.PARTIAL_BUT_UNREDUCED,
    (GradientState.PARTIAL, Sync.AVERAGE): Diagnosis.PARTIAL_BUT_AVERAGED,
}
_UNDECIDED = {
    GradientState.CLOSE: Diagnosis.CLOSE,
    GradientState.ZERO: Diagnosis.ZERO,
    GradientState.NOT_FINITE: Diagnosis.NOT_FINITE,
}
# What to say where the evidence does not show the usual remedy to be right.
_WITHOUT_REMEDY = {
    Diagnosis.PARTIAL_BUT_UNREDUCED: Diagnosis.ALIKE_BUT_UNREDUCED,
    Diagnosis.PARTIAL_BUT_AVERAGED: Diagnosis.ALIKE_BUT_AVERAGED,
}
_MOST_IN_COMMON = 0.35  # twice what chance gives 32 samples
_STATES = tuple(GradientState)


class _Evidence(NamedTuple):
    """About one parameter, over the peers."""

    param: ParamInfo
    reduction: Sync
    gradient: GradientState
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
    peers: PeerGroup,
    params: Sequence[ParamInfo],
    reductions: Sequence[Sync],
    gathered: Gathered,
    history: History,
) -> Iterator[Observation]:
    for evidence in _evidence(params, reductions, gathered):
        param = evidence.param
        if not evidence.is_everywhere:
            yield param.observe(Diagnosis.NOT_ON_ALL_RANKS)
            continue
        placement = history.placements.get(param.key)
        if placement is None:
            placement, diagnosis = _classify(evidence, peers)
            if placement:
                history.placements[param.key] = placement
            if diagnosis is Diagnosis.SHARD_OR_REPLICA:
                history.never_judged.append(param.observe(diagnosis))
            elif diagnosis is Diagnosis.WEIGHTS_DIFFER:
                yield param.observe(diagnosis, peers.label)
            elif diagnosis:
                yield param.observe(diagnosis, measure=evidence.spread)
        if placement is Placement.SHARD:
            yield from judge_shards([(param, evidence.reduction)], history)
        elif placement is not Placement.UNKNOWABLE:
            yield from _judge_reduction(evidence, peers, history)


def judge_shards(
    shards: Iterable[tuple[ParamInfo, Sync]], history: History
) -> Iterator[Observation]:
    shard, unreduced = Placement.SHARD, Sync.NONE  # an enum's member is slow to look up
    for param, reduction in shards:
        history.placements[param.key] = shard
        if reduction is not unreduced:
            yield param.observe(Diagnosis.SHARDS_REDUCED)


def _evidence(
    params: Sequence[ParamInfo], tagged: Sequence[Sync], gathered: Gathered
) -> Iterator[_Evidence]:
    rows, everywhere = gathered
    before, after = rows["before"], rows["after"]
    ends_equal = (after == after[0]).all((0, 2))
    reductions = list(tagged)
    # A patch or a launcher may reduce what the tags leave alone. The effect shows how.
    for row in np.flatnonzero(ends_equal & (before != after).any((0, 2))):
        if reductions[row] is Sync.NONE:
            reductions[row] = observed_reduction(before[:, row], after[:, row]) or Sync.NONE
    unreduced = np.array([each is Sync.NONE for each in reductions], bool)
    gradients = compare_gradients(before, unreduced)
    weights_differ, weights_vary = compare_weights(rows["weights"], rows["weight_count"][0])
    columns = (
        gradients.spread,
        gradients.is_weak,
        gradients.is_partly_complete,
        _are_only_parts(params, gradients, reductions),
        everywhere,
        _differs(rows["size"]),
        _differs(rows["start"]) | _differs(rows["stop"]),
        weights_differ & (rows["weight_count"] > 0).all(0),
        weights_vary,
        ends_equal | ~np.isfinite(after).all((0, 2)),
    )
    states = [_STATES[state] for state in gradients.state.tolist()]
    found = zip(params, reductions, states, *(each.tolist() for each in columns), strict=True)
    return map(_Evidence._make, found)


def _are_only_parts(
    params: Sequence[ParamInfo], gradients: GradientStatistics, reductions: Sequence[Sync]
) -> NDArray[np.bool_]:
    """Whether the ranks' gradients have nothing in common, which a sum would count again.

    One tensor's samples are few, so the same parameter of every layer is taken together.
    """
    alike: dict[str, list[int]] = {}
    for row in np.flatnonzero(gradients.state == GradientState.PARTIAL).tolist():
        if reductions[row] is not Sync.SUM or is_pinned(params[row].parameter):
            alike.setdefault(in_any_layer(params[row].name), []).append(row)
    found = np.zeros(len(params), bool)
    for rows in alike.values():
        in_common = gradients.in_common[rows]
        found[rows] = (in_common.mean() < _MOST_IN_COMMON) & (in_common < 1)
    return found


def _differs(column: NDArray[Any]) -> NDArray[np.bool_]:
    differs: NDArray[np.bool_] = (column != column[0]).any(0)
    return differs


def _classify(evidence: _Evidence, peers: PeerGroup) -> tuple[Placement | None, Diagnosis | None]:
    """Shard or replica? The layer knows best, then the values, and last Megatron's tag."""
    param = evidence.param
    is_copy = peers.hold_copies or param.is_shard is False
    if evidence.sizes_differ:
        return Placement.SHARD, None
    is_tagged = getattr(param.parameter, "tensor_model_parallel", False)
    is_reduced = evidence.reduction is not Sync.NONE
    gradient = None if evidence.ranges_differ else evidence.gradient
    is_complete = gradient is GradientState.COMPLETE and not evidence.is_weak
    if evidence.weights_differ:
        if is_copy or (is_reduced and not is_tagged and not param.in_experts):
            return Placement.REPLICA, Diagnosis.WEIGHTS_DIFFER
        # Kernels that are not deterministic move replicas apart, but keep their gradients close.
        has_drifted = not is_tagged and (is_complete or gradient is GradientState.CLOSE)
        return Placement.REPLICA if has_drifted else Placement.SHARD, None

    if is_copy or is_reduced or is_complete:
        return Placement.REPLICA, None
    if not is_tagged and (evidence.weights_vary or has_policy(param.parameter)):
        return Placement.REPLICA, None
    if gradient is GradientState.COMPLETE and not is_tagged:
        return Placement.REPLICA, None
    if gradient is not GradientState.PARTIAL:
        return None, None
    if is_tagged and not evidence.weights_vary:
        return Placement.SHARD, None
    untagged = Diagnosis.NO_TAG_AT_ALL if evidence.is_only_parts else Diagnosis.ALIKE_WITHOUT_A_TAG
    return Placement.UNKNOWABLE, Diagnosis.SHARD_OR_REPLICA if is_tagged else untagged


def _judge_reduction(evidence: _Evidence, peers: PeerGroup, history: History) -> list[Observation]:
    param, judged = evidence.param, history.judged("TP")
    if evidence.ranges_differ:
        return [param.observe(Diagnosis.OTHER_RANGES, peers.label)]
    if not param.owned:
        return []  # another DP rank has it
    if evidence.reduction is not Sync.NONE and not evidence.ends_equal:
        return [param.observe(Diagnosis.GRADIENTS_DIFFER, peers.label)]
    is_summed = evidence.reduction is Sync.SUM
    if is_summed and evidence.is_partly_complete:
        judged.add(param.key)
        return [param.observe(Diagnosis.PARTLY_COMPLETE_BUT_SUMMED, str(peers.size))]
    if undecided := _UNDECIDED.get(evidence.gradient):
        return [] if param.key in judged else [param.observe(undecided)]
    diagnosis = _FAULTS.get((evidence.gradient, evidence.reduction))
    if diagnosis is None:
        if is_summed and is_pinned(param.parameter) and not evidence.is_only_parts:
            return [param.observe(Diagnosis.SUMMED_AS_ASKED)]
        judged.add(param.key)
        history.suspicions.pop(param.key, None)
        if is_summed:
            history.had_parts.add(param.key)
        return []
    if diagnosis is Diagnosis.PARTIAL_BUT_UNREDUCED and evidence.ends_equal:
        return [param.observe(Diagnosis.OTHER_REDUCTION)]
    is_weak = evidence.is_weak or (is_summed and param.key in history.had_parts)
    if is_weak and not history.confirms(param, diagnosis):
        return [param.observe(Diagnosis.SEEN_ONCE)]
    judged.add(param.key)
    if diagnosis is Diagnosis.PARTIAL_BUT_UNREDUCED and peers.hold_copies:
        diagnosis = Diagnosis.EXPERTS_UNREDUCED
    elif evidence.gradient is GradientState.PARTIAL and not evidence.is_only_parts:
        diagnosis = _WITHOUT_REMEDY[diagnosis]
    return [param.observe(diagnosis, str(peers.size), evidence.spread)]
