"""Hold every rank's results against one rank's, at the fixed tolerance of fp32.

The proofs use this and not `check`'s judge, whose tolerances adapt to the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .difference import Difference, worst
from .shards import shard_of
from .step import Step


@dataclass(frozen=True)
class Comparison:
    loss: Difference
    grad_norm: Difference
    grads: dict[str, Difference]

    @property
    def wrong_grads(self) -> dict[str, Difference]:
        return {name: found for name, found in self.grads.items() if found.is_off}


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
