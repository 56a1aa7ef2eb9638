"""Weights that are the same on every layout, and whose values tell where a shard belongs.

No two elements of a tensor are equal, so nothing here relies on the plan that is under test.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...frameworks.pytorch import without_wrappers


def drawn(name: str, shape: torch.Size, center: float = 0.0) -> Tensor:
    """Evenly spaced values in a random order, as large as keeps a layer's output of one size."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    count = math.prod(shape)
    spread = math.sqrt(3 / shape[-1]) if len(shape) > 1 else 0.2
    even = (2 * torch.randperm(count, generator=generator, device="cpu").double() + 1) / count - 1
    return (center + spread * even).float().view(shape)


@torch.no_grad()
def draw_weights(model: Any, only: str = "") -> Any:
    """Of parameters with `only` in their name. A vector that starts constant stays near that."""
    for name, parameter in model.named_parameters():
        if only in name and parameter.is_floating_point() and parameter.numel():
            is_constant = parameter.dim() < 2 and parameter.min() == parameter.max()
            center = float(parameter.max()) if is_constant else 0.0
            parameter.copy_(drawn(name, parameter.shape, center))
    return model


def whole_gradients(model: Any, whole_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On the host. All ranks call it. A replica's gradient is this rank's own."""
    found = {}
    for wrapped_name, parameter in model.named_parameters():
        if parameter.requires_grad:
            name = without_wrappers(wrapped_name)
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            weights, grad = _gathered(parameter.detach()), _gathered(grad.detach())
            found[name] = _in_place(grad, weights, whole_weights[name].to(weights)).cpu()
    return found


def _gathered(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
    return whole


def _in_place(grad: Tensor, weights: Tensor, whole: Tensor) -> Tensor:
    if weights.shape == whole.shape and weights.equal(whole):
        return grad.clone()
    ordered, order = whole.flatten().sort()
    places = order[torch.searchsorted(ordered, weights.flatten()).clamp(max=len(order) - 1)]
    if not whole.flatten()[places].equal(weights.flatten()):
        raise ValueError("a rank holds weights that are no part of the reference's")
    sums = grad.new_zeros(2, whole.numel())
    sums[0, places], sums[1, places] = grad.flatten(), 1
    if weights.numel() < whole.numel():
        dist.all_reduce(sums)
    return (sums[0] / sums[1].clamp(min=1)).view(whole.shape)
