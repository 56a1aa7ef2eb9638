"""How far rounding alone can move each gradient, measured on the model itself.

A layout splits each sum into parts, and rounds each part: with `n` ranks in a stage, that is up
to `n` more roundings in every operation. One rounding has a twelfth of the variance of a step to
the next representable number. So the one-rank step is repeated with `n / 12` of the weights moved
by such a step, and three times the change that this causes is allowed.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .difference import TOLERANCE, Difference
from .errors import CannotJudge
from .step import Step

BLIND = 0.25
"""A tolerance from which a missing half of the gradient might pass."""
_SIGMAS = 3
_ROUNDINGS_IN_A_STEP = 12
_MAX_AMPLIFICATION = 1000  # of a rounding error, by a model that is deterministic
_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Tolerances:
    loss: float
    grads: Mapping[str, float]


def nudged(
    weights: Mapping[str, Tensor], ranks_in_a_stage: int, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """By steps of `dtype`, if autocast rounds the weights to that."""
    generator = torch.Generator().manual_seed(0)
    share = ranks_in_a_stage / _ROUNDINGS_IN_A_STEP

    def nudge(weight: Tensor) -> Tensor:
        bits = weight.view(_SAME_SIZE[weight.element_size()])
        is_moved = (torch.rand(bits.shape, generator=generator) < share) & (weight != 0)
        direction = 2 * torch.randint(2, bits.shape, generator=generator) - 1
        return (bits + (is_moved * direction).to(bits.dtype)).view(weight.dtype)

    def as_computed(weight: Tensor) -> Tensor:
        return nudge(weight.to(dtype or weight.dtype)).to(weight.dtype)

    return {name: as_computed(w) if w.is_floating_point() else w for name, w in weights.items()}


def tolerances(
    reference: Step, after_nudge: Step, least: float = TOLERANCE, dtype: torch.dtype | None = None
) -> Tolerances:
    moved = {
        name: Difference.between(after_nudge.grads[name], grad).error
        for name, grad in reference.grads.items()
        if grad.any()
    }
    # A tensor with few elements gives a poor estimate, so none is taken to be below the median.
    typical = statistics.median(moved.values())
    dtypes = {weight.dtype for weight in reference.weights.values() if weight.is_floating_point()}
    spacing = max(torch.finfo(each).eps for each in (*dtypes, dtype or torch.float64))
    if not typical < min(_MAX_AMPLIFICATION * spacing, BLIND / _SIGMAS):
        raise CannotJudge(
            f"two steps on one rank differ by {typical:.1e}, so no layout can be judged. "
            "Turn dropout and any other randomness off, and use fp32"
        )

    def allowed(change: float) -> float:
        return max(least, _SIGMAS * max(change, typical))

    return Tolerances(allowed(0), {name: allowed(moved.get(name, 0)) for name in reference.grads})
