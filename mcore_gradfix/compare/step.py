"""The result of a training step on one rank, or of a closed form."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """What one rank computed."""

    rank: int
    loss: float
    grad_norm: float
    grads: dict[str, Tensor]
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    sections: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For weights that stack several projections, each sharded by itself: their relative sizes."""
