"""Hold one run against the reference, and say in words how each quantity is wrong."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .comparison import Held, held_by
from .difference import TOLERANCE, Difference
from .factors import name_factor, subsets
from .rounding import Tolerances
from .rows import FORWARD_DIFFERS, Measure
from .step import Step

LOSS, NORM = "loss", "gradient norm"


@dataclass(frozen=True)
class Judge:
    reference: Step
    tolerances: Tolerances
    sizes: Mapping[str, int]
    """Of each parallel axis, by name."""
    places: Sequence[Mapping[str, int]]
    """Each rank's place on the axes that together number the ranks."""
    micro_batches: int

    def measure(self, ranks: Sequence[Step]) -> dict[str, Measure]:
        """The loss, the norm and each gradient, by name."""
        losses = [rank.loss for rank in ranks]
        loss = _scalar(LOSS, losses, self.reference.loss, self.tolerances.loss, FORWARD_DIFFERS)
        held = {name: held_by(ranks, self.reference, name) for name in self.reference.grads}
        grads = {name: self._gradient(name, parts, loss.ok) for name, parts in held.items()}
        for rank in ranks:
            for name in (name for name in rank.grads if name not in grads):
                grads[name] = _unmatched(name, rank.rank, "trained on the layout only")

        norms = [rank.grad_norm for rank in ranks]
        if all(found.ok for found in grads.values()):
            # The run's own gradients give the right norm exactly, however coarse the dtype.
            expected, tolerance = _norm_of(held), TOLERANCE
            why = "counts replicas again" if max(norms) > expected else "leaves shards out"
        else:
            expected, tolerance = self.reference.grad_norm, self.tolerances.loss
            why = "follows from the gradients"
        return {LOSS: loss, NORM: _scalar(NORM, norms, expected, tolerance, why), **grads}

    def _gradient(self, name: str, held: list[Held], forward_ok: bool) -> Measure:
        if not held:
            return _unmatched(name, 0, "trained on one rank only")
        tolerance = self.tolerances.grads[name]
        rank, worst = _worst({each.rank: each.difference for each in held})
        agree = all(
            Difference.between(other.grad, first.grad).error <= tolerance
            for first, *others in self._replicas(held, apart=())
            for other in others
        )

        diagnosis: str | None
        if worst.error <= tolerance and agree:
            diagnosis = None
        elif not forward_ok:
            diagnosis = FORWARD_DIFFERS
        elif not all(each.grad.isfinite().all() for each in held):
            diagnosis = "not finite"
        elif not any(each.grad.any() for each in held):
            diagnosis = "no gradient arrives"
        elif not agree:
            diagnosis = self._missing_reduction(held, tolerance)
        else:
            diagnosis = self._wrong_scale(held, worst.ratio, tolerance)
        wrong = int(diagnosis is not None)
        return Measure(worst.ratio, worst.error, tolerance, name, rank, wrong, agree, diagnosis)

    def _replicas(self, held: list[Held], apart: Sequence[str]) -> list[list[Held]]:
        """Groups that hold the same shard, and have the same place on the axes in `apart`."""
        groups = defaultdict(list)
        for each in held:
            groups[each.shard, tuple(self.places[each.rank][axis] for axis in apart)].append(each)
        return [*groups.values()]

    def _missing_reduction(self, held: list[Held], tolerance: float) -> str:
        """Look for the fewest axes across which the replicas add up to the right gradient."""
        axes = [axis for axis in self.places[0] if self.sizes[axis] > 1]
        for across in subsets(axes):
            groups = self._replicas(held, apart=[axis for axis in axes if axis not in across])
            for verb, is_mean in (("reduced", False), ("averaged", True)):
                if all(
                    _adds_up(group, len(group) if is_mean else 1, tolerance) for group in groups
                ):
                    return f"never {verb} across {' and '.join(across)}"
        return "replicas disagree"

    def _wrong_scale(self, held: list[Held], factor: float, tolerance: float) -> str:
        if not all(_adds_up([each], factor, tolerance) for each in held):
            return "part of it is wrong"
        return name_factor(factor, tolerance, self.sizes, self.micro_batches)


def _norm_of(held: Mapping[str, Iterable[Held]]) -> float:
    distinct = {(name, each.shard): each.grad for name, parts in held.items() for each in parts}
    return math.hypot(*(float(grad.double().norm()) for grad in distinct.values()))


def _unmatched(name: str, rank: int, why: str) -> Measure:
    return Measure(math.nan, math.nan, 0.0, name, rank, 1, True, why)


def _scalar(name: str, values: list[float], expected: float, tolerance: float, why: str) -> Measure:
    rank, worst = _worst({r: Difference.between(v, expected) for r, v in enumerate(values)})
    is_off = not worst.error <= tolerance
    agree = all(Difference.between(value, values[0]).error <= tolerance for value in values)
    diagnosis = why if is_off else None
    return Measure(worst.ratio, worst.error, tolerance, name, rank, int(is_off), agree, diagnosis)


def _adds_up(replicas: list[Held], divisor: float, tolerance: float) -> bool:
    total = sum(each.grad for each in replicas) / divisor
    return Difference.between(total, replicas[0].expected).error <= tolerance


def _worst(by_rank: Mapping[int, Difference]) -> tuple[int, Difference]:
    return max(by_rank.items(), key=lambda item: (math.isnan(item[1].error), item[1].error))
