"""Hold one run against the reference, and say in words how each quantity is wrong."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..harness.layout import Layout, coordinates
from .difference import TOLERANCE, Difference
from .rounding import Tolerances
from .rows import FORWARD_DIFFERS, Measure
from .shards import shard_number, shard_of
from .step import Step

LOSS, NORM = "loss", "gradient norm"


@dataclass(frozen=True)
class Judge:
    reference: Step
    tolerances: Tolerances
    layout: Layout
    micro_batches: int

    def measure(self, ranks: Sequence[Step]) -> dict[str, Measure]:
        """The loss, the norm and each gradient, by name."""
        losses = [rank.loss for rank in ranks]
        loss = _scalar(LOSS, losses, self.reference.loss, self.tolerances.loss, FORWARD_DIFFERS)
        held: dict[str, dict[int, Tensor]] = {name: {} for name in self.reference.grads}
        for rank in ranks:
            for name, grad in rank.grads.items():
                held.setdefault(name, {})[rank.rank] = grad
        grads = {name: self._gradient(name, on, loss.ok) for name, on in held.items()}

        norms = [rank.grad_norm for rank in ranks]
        if all(found.ok for found in grads.values()):
            # The run's own gradients give the right norm exactly, however coarse the dtype.
            expected, tolerance = self._norm_of(held), TOLERANCE
            why = "counts replicas again" if max(norms) > expected else "leaves shards out"
        else:
            expected, tolerance = self.reference.grad_norm, self.tolerances.loss
            why = "follows from the gradients"
        return {LOSS: loss, NORM: _scalar(NORM, norms, expected, tolerance, why), **grads}

    def _norm_of(self, held: Mapping[str, Mapping[int, Tensor]]) -> float:
        distinct = {
            (name, shard_number(self.reference.grads[name], grad, rank)): grad
            for name, by_rank in held.items()
            for rank, grad in by_rank.items()
        }
        return math.hypot(*(float(grad.double().norm()) for grad in distinct.values()))

    def _gradient(self, name: str, held: Mapping[int, Tensor], forward_ok: bool) -> Measure:
        if not held or name not in self.reference.grads:
            why = "trained on the layout only" if held else "trained on one rank only"
            return Measure(math.nan, math.nan, 0.0, name, min(held, default=0), 1, True, why)
        whole, tolerance = self.reference.grads[name], self.tolerances.grads[name]
        sections = self.reference.sections.get(name, (1,))
        expected = {r: shard_of(whole, name, g.shape, r, sections) for r, g in held.items()}
        rank, worst = _worst({r: Difference.between(held[r], expected[r]) for r in held})
        replicas = defaultdict(list)
        for holder, grad in held.items():
            replicas[shard_number(whole, grad, holder)].append(holder)
        agree = all(
            Difference.between(held[other], held[first]).error <= tolerance
            for first, *others in replicas.values()
            for other in others
        )

        diagnosis: str | None
        if worst.error <= tolerance and agree:
            diagnosis = None
        elif not forward_ok:
            diagnosis = FORWARD_DIFFERS
        elif not all(grad.isfinite().all() for grad in held.values()):
            diagnosis = "not finite"
        elif not any(grad.any() for grad in held.values()):
            diagnosis = "no gradient arrives"
        elif not agree:
            diagnosis = self._missing_reduction(held, expected, [*replicas.values()], tolerance)
        else:
            diagnosis = self._wrong_scale(held, expected, worst.ratio, tolerance)
        wrong = int(diagnosis is not None)
        return Measure(worst.ratio, worst.error, tolerance, name, rank, wrong, agree, diagnosis)

    def _missing_reduction(
        self,
        held: Mapping[int, Tensor],
        expected: Mapping[int, Tensor],
        replicas: list[list[int]],
        tolerance: float,
    ) -> str:
        """Look for the fewest axes across which the replicas add up to the right gradient."""
        places = {rank: coordinates(self.layout, rank) for rank in held}
        axes = [axis for axis in ("TP", "CP", "DP", "PP") if self.layout.axes[axis] > 1]
        for across in _subsets(axes):
            groups = defaultdict(list)
            for shard, ranks in enumerate(replicas):
                for rank in ranks:
                    place = tuple(places[rank][axis] for axis in axes if axis not in across)
                    groups[shard, place].append(rank)
            for verb, is_mean in (("reduced", False), ("averaged", True)):
                totals = {
                    ranks[0]: sum(held[r] for r in ranks) / (len(ranks) if is_mean else 1)
                    for ranks in groups.values()
                }
                if _all_within(totals, expected, tolerance):
                    return f"never {verb} across {' and '.join(across)}"
        return "replicas disagree"

    def _wrong_scale(
        self,
        held: Mapping[int, Tensor],
        expected: Mapping[int, Tensor],
        factor: float,
        tolerance: float,
    ) -> str:
        if not _all_within({r: grad / factor for r, grad in held.items()}, expected, tolerance):
            return "part of it is wrong"
        if names := self._names_for(factor, tolerance):
            return f"counted {names} times"
        if names := self._names_for(1 / factor, tolerance):
            return f"divided by {names}"
        return "scaled wrongly"

    def _names_for(self, factor: float, tolerance: float) -> str:
        """The simplest products of the layout's sizes that equal `factor`. Several may."""
        sizes = {axis: size for axis, size in self.layout.axes.items() if size > 1}
        matches = [
            axes
            for axes in _subsets([*sizes])
            if math.isclose(math.prod(sizes[a] for a in axes), factor, rel_tol=tolerance)
        ]
        names = [" x ".join(axes) for axes in matches if len(axes) == len(matches[0])]
        if not names and math.isclose(self.micro_batches, factor, rel_tol=tolerance):
            return "the number of micro-batches"
        return " or ".join(names)


def _scalar(name: str, values: list[float], expected: float, tolerance: float, why: str) -> Measure:
    rank, worst = _worst({r: Difference.between(v, expected) for r, v in enumerate(values)})
    is_off = not worst.error <= tolerance
    agree = all(Difference.between(value, values[0]).error <= tolerance for value in values)
    diagnosis = why if is_off else None
    return Measure(worst.ratio, worst.error, tolerance, name, rank, int(is_off), agree, diagnosis)


def _subsets(axes: list[str]) -> list[tuple[str, ...]]:
    return [c for size in range(len(axes)) for c in itertools.combinations(axes, size + 1)]


def _all_within(
    found: Mapping[int, Tensor | float], expected: Mapping[int, Tensor], tolerance: float
) -> bool:
    return all(Difference.between(v, expected[r]).error <= tolerance for r, v in found.items())


def _worst(by_rank: Mapping[int, Difference]) -> tuple[int, Difference]:
    return max(by_rank.items(), key=lambda item: (math.isnan(item[1].error), item[1].error))
