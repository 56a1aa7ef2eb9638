"""Hold every rank's results against one rank's, at the fixed tolerance of fp32.

The proofs use this and not `check`'s judge, whose tolerances adapt to the model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from mcore_gradfix.check.difference import Difference
from mcore_gradfix.check.layout import Layout
from mcore_gradfix.check.shards import parameters_by_global_name, shard_of
from mcore_gradfix.check.step import Job, Step, Trainer
from mcore_gradfix.cpu import run_ranks

from .worst import worst

IDLE = 3.0
"""Seconds after which ranks that all do nothing count as hung."""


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

    return compare(run_ranks(work, layout.world_size, idle=IDLE), reference)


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
        loss=worst([Difference.between(rank.loss, reference.loss) for rank in ranks]),
        grad_norm=worst([Difference.between(r.grad_norm, reference.grad_norm) for r in ranks]),
        grads={name: worst(differences) for name, differences in found.items()},
    )


def present_weights(trainer: Trainer) -> dict[str, Tensor]:
    return {n: p.detach().clone() for n, p in parameters_by_global_name(trainer.chunks).items()}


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
