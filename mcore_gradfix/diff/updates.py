"""What lies beyond the gradients of a step: their norm, their clipping, and the update itself."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from ..compare.rows import Measure
from .gaps import ZERO, Gap
from .judge import BETWEEN, Ruling
from .reading import RecordedStep, Recording
from .steps import MeasuredStep
from .tolerance import MOST, Tolerance

NORM, CLIPPING = "gradient norm", "clipping"
_ALL = "all the weights"
_LOST_IN_ROUNDING = 0.5
_LEAST_FACTOR, _LEAST_TURN, _SURE_TURN = 2e-3, 0.02, 0.3


def _norms(verdicts: Sequence[Ruling]) -> tuple[float, float]:
    a, b = (math.hypot(*(each.norms[side] for each in verdicts)) for side in (0, 1))
    return a, b


def _exactness(least: Tolerance) -> float:
    """Of a norm or a factor that a job computes from its own gradients, in their dtype."""
    return max(least.error / 2, 1e-4)


def of_norm(
    a: RecordedStep, b: RecordedStep, verdicts: Sequence[Ruling], least: Tolerance
) -> Measure | None:
    """Each run's own gradients give its right norm, however coarse the dtype."""
    if not a.grad_norms or not b.grad_norms:
        return None
    (own_a, own_b), ours = _norms(verdicts), next(iter(a.grad_norms.values()))
    if not (own_a and own_b and 0 < ours < math.inf):
        return None
    is_sound = not any(each.diagnosis for each in verdicts)
    expected, tolerance = ours * own_b / own_a if is_sound else ours, _exactness(least)

    def gap(norm: float, reference: float) -> float:
        return abs(norm / reference - 1) if math.isfinite(norm) else math.inf

    rank, theirs = max(b.grad_norms.items(), key=lambda each: gap(each[1], expected))
    agree = max(b.grad_norms.values()) <= min(b.grad_norms.values()) * (1 + tolerance)
    diagnosis = None
    if gap(theirs, expected) > tolerance:
        side, off = max(
            (("", theirs / own_b), (" in A", ours / own_a)), key=lambda e: abs(e[1] - 1)
        )
        why = "counts replicas again" if off > 1 else "leaves shards out"
        diagnosis = f"{why}{side}" if is_sound else "follows from the gradients"
    found = int(diagnosis is not None), agree, diagnosis
    return Measure(theirs / ours, gap(theirs, expected), tolerance, NORM, rank, *found)


def is_norm_off_in_both(
    runs: Sequence[Recording], step: MeasuredStep, verdicts: Sequence[Ruling], least: Tolerance
) -> bool:
    """A framework on several ranks may have miscounted alike. A script may clip any subset."""
    if any(each.gap is None and each.why_unjudged != ZERO for each in verdicts):
        return False
    return all(
        run.headers[0].framework != "torch"
        and len(run.headers) > 1
        and any(abs(norm - own) > _exactness(least) * own for norm in side.grad_norms.values())
        for run, side, own in zip(runs, (step.a, step.b), _norms(verdicts), strict=True)
    )


def of_clipping(verdicts: Sequence[Ruling], least: Tolerance) -> Measure | None:
    """Adam's first update is the same for any factor, so the update would not show it."""
    gaps = [each.gap for each in verdicts if each.gap and each.gap.has_figures]
    tolerance, (own_a, own_b) = _exactness(least), _norms(verdicts)
    found = []
    for gap in gaps:
        for side, factors in (("", gap.y.clipped_by), (" in A", gap.x.clipped_by)):
            if (
                factors
                and (spread := max(factors.values()) / min(factors.values())) > 1 + tolerance
            ):
                rank, why = max(factors, key=factors.__getitem__), f"the ranks clip unlike{side}"
                return Measure(spread, spread - 1, tolerance, CLIPPING, rank, 1, False, why)
        if gap.x.clipped_by and gap.y.clipped_by:
            off = _clipped_more(gap)
            # By the same threshold, it is clipped less by as much as its norm is smaller.
            sound = (0.0, math.log(own_a / own_b), -gap.distance.off)
            found.append((max(off - max(sound), min(sound) - off, 0.0), off, gap.rank))
    if not found:
        return None
    error, off, rank = max(found)
    wrong = "another threshold, or only one run clips" if error > tolerance else None
    return Measure(math.exp(off), error, tolerance, CLIPPING, rank, int(bool(wrong)), True, wrong)


def _clipped_more(gap: Gap) -> float:
    """The logarithm of B's factor over A's."""
    ours, theirs = gap.x.clipped_by, gap.y.clipped_by
    return math.log(min(theirs.values()) / min(ours.values())) if ours and theirs else 0.0


class UpdateJudge:
    """It remembers the gradients of the steps before, as an optimizer's moments do."""

    def __init__(self, least: Tolerance) -> None:
        self._least = least
        self._errors: dict[str, float] = {}
        self._offs: dict[str, float] = {}
        self.bound: float | None = None
        """The logarithm of the least factor on a whole update that would not have passed."""

    def verdicts(
        self, of_gradients: Sequence[Ruling], floor: Mapping[str, float], rounds_alike: bool
    ) -> list[Ruling]:
        """`floor` has each update's turn in the disturbed run. Weights that are stored in one dtype
        round alike, unless only one run has kept what earlier steps lost."""
        gaps = [each.gap for each in of_gradients if each.agrees and each.gap]
        own_a, own_b = _norms(of_gradients)
        for gap in gaps:
            clipped = abs(_clipped_more(gap)) or abs(math.log(own_a / own_b))
            off = abs(gap.distance.off) + clipped
            self._offs[gap.name] = max(off, self._offs.get(gap.name, 0.0))
            self._errors[gap.name] = max(gap.distance.error, self._errors.get(gap.name, 0.0))
        moved = [gap for gap in gaps if gap.update and any(gap.update_norms)]
        found = {gap.name: self._of_tensor(gap, floor.get(gap.name)) for gap in moved}
        verdicts = [each for each in found.values() if each]
        lacking = (gap for gap in gaps if not gap.update and not gap.is_of_version_1)
        verdicts += (Ruling(gap.name).doubt("no rank could read it") for gap in lacking)
        if moved and (whole := self._of_all(moved, rounds_alike)):
            verdicts.append(whole)
        return verdicts

    def _of_tensor(self, gap: Gap, floor: float | None) -> Ruling | None:
        assert gap.update
        if (rounding := _rounding([gap])) >= _LOST_IN_ROUNDING:
            return None
        apart, error = gap.update, self._errors[gap.name]
        verdict = Ruling(gap.name, gap._replace(distance=apart))
        for side, tensor in enumerate((gap.x, gap.y)):
            are_replicas = not tensor.varies and gap.update_spreads[side]
            if are_replicas and gap.update_spreads[side] > 2 * rounding + _LEAST_FACTOR:
                words = f"replicas with one gradient make other updates{' in A' * (not side)}"
                return verdict.blame(words, "replicas", True)
        if not 0 < abs(apart.factor) < math.inf:
            words = "not finite" if not all(map(math.isfinite, gap.update_norms)) else "no update"
            return verdict.blame(words + " in A" * (not gap.update_norms[0]), "direction", True)
        # Adam blows the rounding in a bias up to a full update. A constant's has too few numbers.
        is_rough = "bias" in gap.name or gap.x.is_constant
        turn = 0.0 if is_rough else apart.turn if apart.factor > 0 else 2.0
        verdict.allowed = max(_LEAST_TURN, 3 * math.sqrt(error), 3 * (floor or 0.0)) + rounding
        factor = _LEAST_FACTOR + 2 * self._offs[gap.name] + rounding + MOST * ("bias" in gap.name)
        factor += min(turn or math.sqrt(error), verdict.allowed) / 4
        if abs(apart.off) > 2 * factor:
            return verdict.blame("another size, as from another learning rate", "factor")
        if turn > min(
            max(2 * verdict.allowed, _SURE_TURN * (floor is None)), max(1.8, verdict.allowed)
        ):
            return verdict.blame("another direction, as from another rule or state", "direction")
        return (
            verdict.doubt(BETWEEN) if abs(apart.off) > factor or turn > verdict.allowed else verdict
        )

    def _of_all(self, gaps: Sequence[Gap], rounds_alike: bool) -> Ruling | None:
        """Only if it does not agree. The norm of all shows a rate even where few weights move."""
        rounding = _rounding(gaps)
        own = [
            sum(each.weights_rounding for each in side)
            for side in zip(*((g.x, g.y) for g in gaps), strict=True)
        ]
        rounds_alike &= math.isclose(*own, rel_tol=MOST)
        ours, theirs = (math.hypot(*(gap.update_norms[side] for gap in gaps)) for side in (0, 1))
        if rounds_alike and rounding >= _LOST_IN_ROUNDING and not (ours and theirs):
            return Ruling(_ALL).doubt(BETWEEN)  # weights moved in only one of the runs
        if not (0 < ours < math.inf and 0 < theirs < math.inf) or (
            rounding >= _LOST_IN_ROUNDING and not rounds_alike
        ):
            return None
        # SGD passes each gradient's own factor on.
        passed_on = sum(self._offs[gap.name] * gap.update_norms[0] ** 2 for gap in gaps) / ours**2
        errors = median(self._errors[gap.name] for gap in gaps)
        sound = max(_LEAST_FACTOR, 2 * self._least.scale) + 2 * passed_on + errors / 2
        sound += min(rounding / 8, MOST / 2) if rounds_alike else rounding
        off = abs(math.log(theirs / ours))
        self.bound = max(self.bound or 0.0, off + sound)
        if off <= sound:
            return None
        whole = gaps[0]._replace(distance=gaps[0].distance._replace(factor=theirs / ours, turn=0.0))
        verdict = Ruling(_ALL, whole, allowed=sound)
        if off > 2 * sound:
            return verdict.blame("another size, as from another learning rate", "factor")
        return verdict.doubt(BETWEEN)


def _rounding(gaps: Sequence[Gap]) -> float:
    """The most that storing the weights can change their update by, over that update."""
    each = (max(g.x.weights_rounding, g.y.weights_rounding) * math.sqrt(g.size) for g in gaps)
    return math.hypot(*each) / math.hypot(*(max(gap.update_norms) for gap in gaps))
