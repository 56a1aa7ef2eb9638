"""How far rounding can move a gradient: as measured by a noise floor, or else as the dtype allows.

Each limit has two numbers. Up to the first a difference is rounding, past the second it is a fault,
and between them it is not settled. They rest on `benchmarks/verdicts`, which shows three things:

- Rounding mostly turns a gradient, and hardly changes its length. So a factor gets a tighter limit
  than an error, and a factor that many tensors share gets the tightest.
- In a trained model in bf16, a few tensors move ten times as far as the floor says, and may even
  double. They are those that a single token dominates. So one tensor is slow to be blamed.
- The quietest tensors of a sound pair are always quiet.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ..compare.rows import folded
from ..record.file import WAKING_STEPS
from .gaps import Gap

MOST = 0.25
"""If the typical gradient moves further by rounding alone, a fault could hide in all of them."""
_LAYER = re.compile(r".*?\.\d+\.")
_MANY, _ALONG = 4, 3
_SATURATED = 0.06  # what a large error makes of a shared factor: it comes from flipped signs


class Limit(NamedTuple):
    sound: float
    fault: float


@dataclass(frozen=True)
class Tolerance:
    """What a dtype allows in a first step, whatever the model."""

    dtype: str
    scale: float
    """For a factor on all the gradients."""
    error: float
    """For the norm of the difference, over the norm."""
    noise: float
    """What rounding alone leaves of a gradient that should be zero, over the typical gradient."""


# In fp32, that of `check`. In the others, one rounding of the loss's divisor is such a factor.
TOLERANCES = {
    each.dtype: each
    for each in (
        Tolerance("fp32", 1e-4, 1e-4, 1e-4 / 16),
        Tolerance("tf32", 2**-8, 2**-8, 2**-9),
        Tolerance("fp16", 2**-8, 2**-8, 2**-9),
        Tolerance("bf16", 0.006, 2**-5, 2**-6),
        Tolerance("fp8", 0.03, 2**-3, 2**-2),
    )
}


class Rounding:
    """The limits in one step with no noise floor, for which the pair's own turns stand in.

    `before` is the typical error in the step before. It is 0 in a job's first step, and infinite
    if that step was not recorded. `woken` are the tensors that had no gradient at first: theirs is
    a multiple of the first update, and as noisy as that.
    """

    def __init__(self, dtype: str, gaps: Sequence[Gap], before: float, woken: Set[str]) -> None:
        self.least, self._woken = TOLERANCES[dtype], woken
        self._is_exact = dtype == "fp32"
        self._margin = 1 if self._is_exact else 4
        self._error = max(0.01, 2 * self.least.error) if before else self.least.error
        self._factor = max(1e-3 * bool(before), self.least.scale)
        # Adam's first updates are near lr * sign(g). An error of e flips a share e of the signs,
        # which moves the update by the root of e, and may move the next gradient as far.
        self._drift = 3 * math.sqrt(before)
        turns = sorted(gap.distance.turn for gap in gaps if gap.name not in woken) or [0.0]
        self.typical, self._quietest = median(turns), turns[len(turns) // 10]
        self._was_quiet = 0 < before <= self._error / 4
        self._is_quiet = self.typical <= self._error / 2 and (self._was_quiet or not before)

    def floor_of(self, gap: Gap) -> float:
        return 0.0

    def error_of(self, gap: Gap) -> Limit:
        if gap.name in self._woken:
            sound = max(self._error, min(self._drift, MOST))
            return Limit(sound, max(sound, self._drift) if self._is_exact else math.inf)
        if self._is_exact:
            return Limit(
                self._error, max(self._error, self._drift, min(100 * self._quietest, 0.01))
            )
        sound = max(self._error, min(self._margin * self.least.error, 6 * self.typical))
        fault = max(sound, self._margin * self._error, self._drift, 25 * self.typical)
        return Limit(sound, fault if self._is_quiet else math.inf)

    def factor_of(self, gap: Gap) -> Limit:
        error = self.error_of(gap)
        if self._is_exact or gap.name in self._woken or gap.size < _MANY**2:
            return error
        if gap.is_coarse:
            fault = max(2 * self._error, error.sound, self._drift)
            return Limit(error.sound, fault if self._is_quiet else math.inf)
        sound = max(2 * self._factor, gap.distance.turn, self.typical)
        return Limit(min(sound, error.sound), 4 * sound if self._is_quiet else math.inf)

    def shared_error(self, gaps: Sequence[Gap], is_all: bool) -> tuple[float, Limit]:
        """Its size, and the limit for that. Only the quietest can show a fault."""
        errors = sorted(gap.distance.error for gap in gaps)
        are_woken = 4 * sum(gap.name in self._woken for gap in gaps) > len(gaps)
        sound = max(self._error, min(self._drift, MOST) * are_woken)
        fault = max(sound, self._margin * self.least.error, self._drift * (1 + are_woken))
        fault = fault if is_all else max(fault, 8 * self.typical)
        quietest = errors[len(errors) // (2 if self._was_quiet and not are_woken else 10)]
        if quietest > fault and (is_all or len(gaps) >= _MANY):
            return quietest, Limit(sound, fault)
        return median(errors), Limit(sound, math.inf)

    def shared_factor(self, gaps: Sequence[Gap], is_all: bool) -> tuple[float, Limit]:
        """Its logarithm, and the limit for that. The quieter half tells best what all share."""
        if is_all:
            gaps = sorted(gaps, key=self._noise_of)[: max(_MANY, len(gaps) // 2)]
        noise = max(median(map(self._noise_of, gaps)), median(gap.distance.turn for gap in gaps))
        # The layers' rounding is not independent, so more of them help only so far.
        share = (0.3 + 0.7 / math.sqrt(len(gaps))) * (1 if is_all else 1.2)
        if len(gaps) >= (_MANY if any(gap.is_coarse for gap in gaps) else 2):
            share = min(share, max(0.3, _SATURATED / (noise or 1)))
        noise *= share
        least = self._factor * (1 if is_all or self._is_exact else 1.5)
        sound, fault = max(least, 0.75 * noise), max(least * (1 if self._is_exact else 2), noise)
        return median(gap.distance.off for gap in gaps), Limit(
            sound, self._if_sure(fault, gaps, is_all)
        )

    def _noise_of(self, gap: Gap) -> float:
        return gap.distance.turn

    def _if_sure(self, fault: float, gaps: Sequence[Gap], is_all: bool) -> float:
        if len(gaps) < _MANY and (not self._is_quiet or any(gap.is_coarse for gap in gaps)):
            return min(self.factor_of(gap).fault for gap in gaps)
        if self._drift:  # which, unlike rounding, may well lie along the gradient
            fault = max(fault, _ALONG * median(map(self._noise_of, gaps)))
        return fault if self._is_quiet or is_all else 1.5 * fault


class Floor:
    """Each gradient's error in one step of a disturbed run.

    One run is one draw, so a tensor also borrows from its kind, its layer and the steps beside it.
    Those are scaled down if the runs have drifted apart by then. `age` counts the job's steps.
    """

    def __init__(
        self, steps: Sequence[Mapping[str, float]], place: int, age: int, woken: Set[str]
    ) -> None:
        def typical(step: Mapping[str, float]) -> float:
            return median([error for name, error in step.items() if name not in woken] or [0.0])

        self.errors, self.has_drifted = steps[place], age > WAKING_STEPS
        own = typical(self.errors)
        highest: dict[str, float] = defaultdict(float)
        for step in steps[max(0, place - 2) : place + 3]:
            scale = min(1.0, 2 * own / other) if own and (other := typical(step)) else 1.0
            for name, error in step.items():
                highest[name] = max(highest[name], scale * error)

        def layer(name: str) -> str:
            return f"{found[0]}{name in woken}" if (found := _LAYER.match(name)) else name

        layers, kinds = _by(layer, highest, max), _by(folded, highest, median)
        self.of_tensor = {
            name: max(error, kinds[folded(name)], layers[layer(name)] / 2)
            for name, error in highest.items()
        }
        self.of_kind = kinds
        self.worst_of_kind = _by(folded, highest, max)
        self.worst = max(highest.values(), default=0.0)


class MeasuredRounding(Rounding):
    """With a noise floor."""

    def __init__(
        self,
        dtype: str,
        gaps: Sequence[Gap],
        before: float,
        floor: Floor,
    ) -> None:
        super().__init__(dtype, gaps, before, frozenset())
        self._floor = floor
        self._error = max(self.least.error, 1e-3 * bool(before))
        self.typical = median(floor.errors.values())
        # Signs flip so rarely in fp32 that one disturbed run may have had none.
        self._drift = 3 * math.sqrt(min(before, self.typical)) * self._is_exact

    def floor_of(self, gap: Gap) -> float:
        own = self._floor.of_tensor.get(gap.name) or self._floor.of_kind.get(folded(gap.name), 0.0)
        return max(own, self.typical / 2, self._error / 4)

    def error_of(self, gap: Gap) -> Limit:
        floor = self.floor_of(gap)
        worst = self._floor.worst_of_kind.get(folded(gap.name), 0.0)
        sound = max(5 * floor, 1.5 * worst) if gap.is_coarse else 4 * floor
        least = max(self._margin * self._error, self._drift)
        return Limit(sound, max(least, 12 * floor, 6 * self._floor.worst))

    def factor_of(self, gap: Gap) -> Limit:
        floor, error = self.floor_of(gap), self.error_of(gap)
        if gap.is_coarse or self._is_exact:
            return Limit(math.log1p(error.sound), math.log1p(error.fault))
        return Limit(math.log1p(2 * floor), math.log1p(max(6 * floor, 4 * self._floor.worst)))

    def shared_error(self, gaps: Sequence[Gap], is_all: bool) -> tuple[float, Limit]:
        floor, size = median(map(self._noise_of, gaps)), median(g.distance.error for g in gaps)
        if len(gaps) < _MANY and not is_all:
            return size, Limit(math.inf, math.inf)
        sound = max(self._error * self._is_exact, (2.5 if is_all else 3.5) * floor)
        return size, Limit(
            sound, max(sound, self._error, self._drift, (4 if is_all else 6) * floor)
        )

    def _noise_of(self, gap: Gap) -> float:
        return max(self._floor.errors.get(gap.name) or self.floor_of(gap), self._error / 4)

    def _if_sure(self, fault: float, gaps: Sequence[Gap], is_all: bool) -> float:
        return max(fault, _ALONG * median(map(self._noise_of, gaps)) * self._floor.has_drifted)


def _by(
    key: Callable[[str], str], values: Mapping[str, float], pick: Callable[[list[float]], float]
) -> dict[str, float]:
    groups = defaultdict(list)
    for name, value in values.items():
        groups[key(name)].append(value)
    return {group: pick(members) for group, members in groups.items()}
