"""Hold every rank's results against one rank's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..cpu import run_ranks
from .layout import Layout
from .shards import shard_of
from .step import Job, Step, Trainer

TOLERANCE = 1e-4
"""The relative error allowed in fp32, for each tensor on each rank."""


@dataclass(frozen=True)
class Difference:
    """One quantity, on the rank where it is furthest from the one-rank run."""

    ratio: float
    """Its norm over the one-rank norm."""
    error: float
    """The norm of the difference over the one-rank norm."""

    @classmethod
    def between(cls, value: Tensor | float, reference: Tensor | float) -> "Difference":
        size, scale, gap = (_norm(x) for x in (value, reference, value - reference))
        if scale == 0:
            return cls(1.0, 0.0) if size == 0 else cls(float("inf"), float("inf"))
        return cls(size / scale, gap / scale)

    @property
    def is_off(self) -> bool:
        return not self.error <= TOLERANCE  # NaN is off

    @property
    def is_a_multiple(self) -> bool:
        """Whether the ratio explains all the error. A partial gradient points elsewhere too."""
        return abs(abs(self.ratio - 1) - self.error) <= TOLERANCE * max(self.ratio, 1)


@dataclass(frozen=True)
class Comparison:
    loss: Difference
    grad_norm: Difference
    grads: dict[str, Difference]

    @property
    def wrong_grads(self) -> dict[str, Difference]:
        return {name: found for name, found in self.grads.items() if found.is_off}


def run_on_one_rank(job: Job) -> Step:
    return run_ranks(lambda: Trainer(job, Layout(), weights=None).step(), 1)[0]


def run_on_layout(
    job: Job, layout: Layout, reference: Step, first: Callable[[], object] = lambda: None
) -> Comparison:
    """Run `first()` and then a step on each rank, from `reference`'s weights."""

    def work() -> Step:
        first()
        return Trainer(job, layout, reference.weights).step()

    return compare(run_ranks(work, layout.world_size), reference)


def compare(ranks: Sequence[Step], reference: Step) -> Comparison:
    found: dict[str, list[Difference]] = {name: [] for name in reference.grads}
    for rank in ranks:
        for name, grad in rank.grads.items():
            sections = reference.sections.get(name, (1,))
            expected = shard_of(reference.grads[name], name, grad.shape, rank.rank, sections)
            found[name].append(Difference.between(grad, expected))
    missing = [name for name, differences in found.items() if not differences]
    if missing:
        raise ValueError(f"no rank has a gradient for {', '.join(missing)}")
    return Comparison(
        loss=_worst([Difference.between(rank.loss, reference.loss) for rank in ranks]),
        grad_norm=_worst([Difference.between(r.grad_norm, reference.grad_norm) for r in ranks]),
        grads={name: _worst(differences) for name, differences in found.items()},
    )


def drifted(ranks: Sequence[Mapping[str, Tensor]], whole: Mapping[str, Tensor]) -> set[str]:
    """The parameters whose replicas are not bit for bit equal, given each rank's weights."""
    first_seen: dict[tuple[str, int], Tensor] = {}
    found = set()
    for rank, weights in enumerate(ranks):
        for name, weight in weights.items():
            shard = rank % (whole[name].numel() // weight.numel())
            if not first_seen.setdefault((name, shard), weight).equal(weight):
                found.add(name)
    return found


def _worst(differences: Sequence[Difference]) -> Difference:
    return max(differences, key=lambda found: (found.is_off, found.error))


def _norm(value: Tensor | float) -> float:
    return float(value.double().norm()) if isinstance(value, Tensor) else abs(value)
