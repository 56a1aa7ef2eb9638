"""What one run of a case gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from mcore_gradfix.compare.difference import Difference, badness, worst

Patches = Mapping[str, Any]
"""The arguments of `apply()`."""


@dataclass(frozen=True)
class Measured:
    """Each quantity on the rank where it is furthest from the reference."""

    grads: Mapping[str, Difference]
    norm: Difference
    loss: Difference | None = None

    def figures(self) -> dict[str, Any]:
        name = max(self.grads, key=lambda name: badness(self.grads[name]))
        return {
            "gradient": _for_json(self.grads[name]),
            "norm": _for_json(self.norm),
            **({"loss": _for_json(self.loss)} if self.loss else {}),
            "worst": name,
            "wrong": sum(found.is_off for found in self.grads.values()),
            "of": len(self.grads),
        }


def _for_json(found: Difference) -> dict[str, float | str]:
    """JSON has no number for NaN or infinity."""
    return {key: x if math.isfinite(x) else str(x) for key, x in asdict(found).items()}


def against(
    expected: Mapping[str, Tensor],
    ranks: Sequence[Mapping[str, Tensor]],
    norms: Iterable[float] | None = None,
) -> Measured:
    """For ranks that each hold whole gradients. `norms` are those that an optimizer reported."""
    return Measured(
        {
            name: worst(Difference.between(rank[name], grad) for rank in ranks)
            for name, grad in expected.items()
        },
        worst(
            Difference.between(norm, norm_of(expected.values()))
            for norm in norms or (norm_of(rank.values()) for rank in ranks)
        ),
    )


def norm_of(grads: Iterable[Tensor]) -> float:
    return math.hypot(*(float(grad.double().norm()) for grad in grads))
