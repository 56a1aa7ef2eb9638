"""Hold every rank's results against one rank's, at the fixed tolerance of fp32.

The proofs use this and not `check`'s judge, whose tolerances adapt to the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .difference import Difference, worst
from .shards import shard_number, shard_of
from .step import Step


@dataclass(frozen=True)
class Comparison:
    loss: Difference
    grad_norm: Difference
    grads: dict[str, Difference]

    @property
    def wrong_grads(self) -> dict[str, Difference]:
        return {name: found for name, found in self.grads.items() if found.is_off}


@dataclass(frozen=True)
class Held:
    """One rank's part of a gradient, beside the same part of the reference."""

    rank: int
    shard: int
    """Replicas have the same."""
    grad: Tensor
    expected: Tensor

    @property
    def difference(self) -> Difference:
        return Difference.between(self.grad, self.expected)


def held_by(ranks: Sequence[Step], reference: Step, name: str) -> list[Held]:
    whole, sections = reference.grads[name], reference.sections.get(name, (1,))

    def held(rank: int, grad: Tensor) -> Held:
        expected = shard_of(whole, name, grad.shape, rank, sections)
        return Held(rank, shard_number(whole, grad, rank), grad, expected)

    return [held(step.rank, step.grads[name]) for step in ranks if name in step.grads]


def compare(ranks: Sequence[Step], reference: Step) -> Comparison:
    found = {name: held_by(ranks, reference, name) for name in reference.grads}
    if missing := [name for name, held in found.items() if not held]:
        raise ValueError(f"no rank has a gradient for {', '.join(missing)}")
    if extra := sorted({name for rank in ranks for name in rank.grads} - found.keys()):
        raise ValueError(f"the reference has no gradient for {', '.join(extra)}")
    return Comparison(
        loss=worst([Difference.between(rank.loss, reference.loss) for rank in ranks]),
        grad_norm=worst([Difference.between(r.grad_norm, reference.grad_norm) for r in ranks]),
        grads={name: worst(each.difference for each in held) for name, held in found.items()},
    )


def drifted(ranks: Sequence[Mapping[str, Tensor]], whole: Mapping[str, Tensor]) -> set[str]:
    """The parameters whose replicas are not bit for bit equal, given each rank's weights."""
    first_seen: dict[tuple[str, int], Tensor] = {}
    found = set()
    for rank, weights in enumerate(ranks):
        for name, weight in weights.items():
            shard = shard_number(whole[name], weight, rank)
            if not first_seen.setdefault((name, shard), weight).equal(weight):
                found.add(name)
    return found
