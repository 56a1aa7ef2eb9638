"""Hold the gradients of one step against the limits: each tensor, each kind, and all together."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from ..compare.rows import Measure, folded
from ..frameworks import discover
from ..patching.declaration import Sign
from . import diagnoses
from .gaps import Gap, Unmeasured, typical_size
from .matching import refuse_other_weights
from .reading import Recording
from .steps import MeasuredStep
from .tolerance import MOST, TOLERANCES, Rounding

BETWEEN = "too far apart to pass, and too near to rule rounding out"
ROUTING = "as far apart as when rounding sends a token to another expert"
SHARDS_OR_REPLICAS = "ranks with equal weights have other gradients, in both runs"
NEGLIGIBLE = "so small that rounding decides it"
ROUTED = re.compile(r"experts?\b|\brouter\b|\bgate\.|\bwg\.")
_BEFORE_THE_ROUTER = re.compile("pre_mlp_layernorm|post_attention_layernorm")
_RIGHT_ANGLE = 1.2  # a turn past this has a cosine below 0.3
# How far the estimate of an error may fall short: from the buckets, and from a few numbers.
_SHORTFALL = {False: 1.5, True: 4.0}


@dataclass
class Ruling:
    name: str
    gap: Gap | None = None
    diagnosis: str | None = None
    sign: Sign | None = None
    why_unjudged: str | None = None
    is_certain: bool = False
    """Whether it is wrong in a way that no other forward pass, such as dropout's, explains."""
    allowed: float = 0.0
    bounds: tuple[float, float] = (math.inf, math.inf)
    """The least factor, as its logarithm, and the least error that would not have passed."""

    @property
    def replicas_agree(self) -> bool:
        return self.sign != "replicas"

    @property
    def agrees(self) -> bool:
        return not (self.diagnosis or self.why_unjudged)

    @property
    def norms(self) -> tuple[float, float]:
        return (self.gap.reference.norm, self.gap.found.norm) if self.gap else (0.0, 0.0)

    def blame(self, diagnosis: str, sign: Sign, is_certain: bool = False) -> "Ruling":
        self.diagnosis, self.sign, self.why_unjudged = diagnosis, sign, None
        self.is_certain = is_certain
        return self

    def doubt(self, why: str) -> "Ruling":
        self.diagnosis, self.sign, self.why_unjudged = None, None, why
        return self

    @property
    def measure(self) -> Measure:
        ratio, error, rank = math.nan, math.nan, 0
        if gap := self.gap:
            ratio, error, rank = abs(gap.distance.factor), gap.distance.error, gap.rank
        found = int(bool(self.diagnosis)), self.replicas_agree, self.diagnosis
        return Measure(ratio, error, self.allowed, self.name, rank, *found)


class GradientJudge:
    def __init__(self, runs: Sequence[Recording], step: MeasuredStep, rounding: Rounding) -> None:
        self._runs, self._step, self._rounding = runs, step, rounding
        self._least = rounding.least
        self._typical_size = typical_size(g for g in step.gaps.values() if isinstance(g, Gap))
        self.factor_on_all = self.factor_on_a_kind = 0.0
        """The logarithms of the least that would not have passed."""

    def verdicts(self) -> list[Ruling]:
        found = self._step.gaps
        verdicts = [
            self._of_tensor(each) if isinstance(each, Gap) else _of_unmeasured(each)
            for each in found.values()
        ]
        pool = [v for v in verdicts if v.gap and not v.diagnosis and v.why_unjudged != NEGLIGIBLE]
        kinds = defaultdict(list)
        for each in pool:
            kinds[folded(each.name)].append(each)
        if pool:
            self.factor_on_all = self._pool(pool, is_all=True)
            self.factor_on_a_kind = max(self._pool(each, is_all=False) for each in kinds.values())
        if self._least.dtype != "fp32" and any(map(ROUTED.search, found)):
            _allow_for_routing(verdicts)
        return verdicts

    def _of_tensor(self, gap: Gap) -> Ruling:
        apart, verdict = gap.distance, Ruling(gap.name, gap)
        errors, factors = self._rounding.error_of(gap), self._rounding.factor_of(gap)
        error, off, verdict.allowed = apart.error, abs(apart.off), errors.sound
        is_within = error <= errors.sound and off <= factors.sound
        is_within &= apart.factor > 0 and apart.is_sign_known and apart.turn < _RIGHT_ANGLE
        if (not is_within or any(gap.spreads)) and self._is_negligible(gap, is_within):
            return verdict.doubt(NEGLIGIBLE)
        if any(differ := self._replicas_differ(gap, is_within)):
            allowed = min(2 * errors.sound, MOST)
            words = diagnoses.of_replicas(gap, differ, allowed, self._runs)
            return verdict.blame(words, "replicas", True)
        if not gap.has_figures:
            return verdict.blame(
                f"no gradient arrives{' in A' * bool(apart.factor)}", "direction", True
            )
        if gap.empty_rank and error > TOLERANCES["fp32"].error:
            return verdict.blame(f"{gap.empty_rank} has only zeros", "direction", True)
        if self._may_be_shards(gap):
            return verdict.doubt(SHARDS_OR_REPLICAS)
        verdict.bounds = off + factors.sound, (error + errors.sound) * _SHORTFALL[gap.is_coarse]
        if is_within:
            return verdict
        is_clean = apart.turn <= max(min(errors.sound, 2 * MOST), self._least.error)
        is_flipped = apart.factor < 0 and is_clean and off < 0.5
        is_flipped &= self._rounding.floor_of(gap) < 1
        if is_flipped or (is_clean and (off > factors.fault or error > errors.fault)):
            words = diagnoses.of_factor(apart.factor, min(factors.sound, MOST), self._runs)
            return verdict.blame(words, "factor", _is_plain_factor(gap))
        if error <= errors.fault:
            return verdict.doubt(BETWEEN)
        if error > 1 and not gap.x.has_the_weights_of(gap.y):
            refuse_other_weights([gap.name])  # and not only other rows of padding
        return verdict.blame(diagnoses.of_direction(gap), "direction", _is_plain_factor(gap))

    def _is_negligible(self, gap: Gap, is_within: bool) -> bool:
        """A gradient that should be zero, such as that of the keys' bias, is all rounding."""
        if gap.has_figures and gap.distance.turn < 0.1 * min(gap.distance.error, 1):
            return False  # rounding makes no multiple of itself
        size = gap.largest_size * min(max(gap.distance.error, *gap.spreads), 1)
        may_be_zero = "bias" in gap.name or gap.name in self._step.mere_rounding
        least = self._least if gap.has_figures and may_be_zero else TOLERANCES["fp32"]
        is_off = not is_within or max(gap.spreads) > self._least.error
        return is_off and size < least.noise * self._typical_size

    def _replicas_differ(self, gap: Gap, is_within: bool) -> list[bool]:
        def differ(side: int) -> bool:
            tensor, other = (gap.x, gap.y)[:: -1 if side else 1]
            if gap.spreads[side] <= self._least.error:
                return False
            if tensor.is_constant or tensor.count > 1:  # equal weights need not be replicas
                has_more = tensor.distinct_weights.size > other.distinct_weights.size
                is_replica = tensor.count == 1 and not self._step.is_sharded[side]
                return is_replica or (has_more and not is_within)
            return not (other.varies and self._has_local_experts(gap))

        return [differ(0), differ(1)]

    def _has_local_experts(self, gap: Gap) -> bool:
        """Experts may start as copies of one, and each rank may number its own from 0."""
        return "expert" in gap.name and not all(
            _pairs_experts_by_name(run.headers[0].framework) for run in self._runs
        )

    def _may_be_shards(self, gap: Gap) -> bool:
        is_split = min(gap.spreads) > self._least.error and gap.x.count == gap.y.count == 1
        return is_split and gap.x.is_said_to_be_whole and gap.y.is_said_to_be_whole

    def _pool(self, members: Sequence[Ruling], is_all: bool) -> float:
        """Blames or doubts what they share. Returns the least factor that would not have passed."""
        gaps = [each.gap for each in members if each.gap]
        off, factors = self._rounding.shared_factor(gaps, is_all)
        error, errors = self._rounding.shared_error(gaps, is_all)
        is_factor = abs(off) > factors.fault
        turn = median(gap.distance.turn for gap in gaps) if is_factor else error
        for each, gap in zip(members, gaps, strict=True):
            if each.diagnosis:
                continue
            if is_factor and gap.distance.off / off > 0.5 and turn <= max(errors.sound, abs(off)):
                words = diagnoses.of_factor(math.exp(off), factors.sound, self._runs)
                each.blame(words, "factor", _is_plain_factor(gap))
            elif (is_factor or error > errors.fault) and gap.distance.error >= error / 4:
                each.blame(diagnoses.of_direction(gap), "direction")
            elif each.agrees and (abs(off) > factors.sound or error > errors.sound):
                each.doubt(BETWEEN)
        return abs(off) + factors.sound


def _of_unmeasured(found: Unmeasured) -> Ruling:
    verdict = Ruling(found.name)
    return (
        verdict.blame(found.why, "direction", True) if found.is_wrong else verdict.doubt(found.why)
    )


def _is_plain_factor(gap: Gap) -> bool:
    return gap.distance.error > max(0.1, 10 * gap.distance.turn)


def _allow_for_routing(verdicts: Iterable[Ruling]) -> None:
    """One such token changes its experts' gradients a lot, and all that come before them."""
    kinds = defaultdict(list)
    for each in verdicts:
        kinds[folded(each.name)].append(each)
    for kind, members in kinds.items():
        is_routed = ROUTED.search(kind) or _BEFORE_THE_ROUTER.search(kind)
        errors = [each.gap.distance.error if each.gap else 0.0 for each in members]
        if median(errors) > (2 * MOST if is_routed else MOST):
            continue
        for each, error in zip(members, errors, strict=True):
            is_idle_once = each.gap and not each.gap.has_figures and "expert" in kind
            is_near = each.diagnosis and not each.is_certain and (is_routed or error <= MOST)
            if each.replicas_agree and (is_idle_once or is_near or each.why_unjudged == BETWEEN):
                each.doubt(ROUTING)


@functools.cache
def _pairs_experts_by_name(framework: str) -> bool:
    return any(
        each.name == framework and each.updates and each.updates.pairs_experts_by_name
        for each in discover()
    )
