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
from torch.distributed.tensor import DTensor, distribute_tensor

from ...compare.shards import shard_of
from ...frameworks.deepspeed import FRAMEWORK as DEEPSPEED
from ...frameworks.pytorch import without_wrappers
from ...patching.framework import GradientPart

_MARK = "_is_drawn"


def drawn(name: str, shape: torch.Size, center: float = 0.0) -> Tensor:
    """Evenly spaced values in a random order, as large as keeps a layer's output of one size."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    count = math.prod(shape)
    spread = math.sqrt(3 / shape[-1]) if len(shape) > 1 else 0.2
    even = (2 * torch.randperm(count, generator=generator, device="cpu").double() + 1) / count - 1
    return (center + spread * even).float().view(shape)


@torch.no_grad()
def draw_weights(model: Any, salt: str = "") -> Any:
    """Those that are not marked as drawn. A vector that starts constant stays near that."""
    for name, parameter in model.named_parameters():
        if not hasattr(parameter, _MARK) and parameter.is_floating_point() and parameter.numel():
            is_constant = parameter.dim() < 2 and parameter.min() == parameter.max()
            center = float(parameter.max()) if is_constant else 0.0
            parameter.copy_(drawn(salt + name, parameter.shape, center))
    return mark_as_drawn(model)


def mark_as_drawn(model: Any) -> Any:
    for parameter in model.parameters():
        setattr(parameter, _MARK, True)
    return model


@torch.no_grad()
def set_weights(model: Any, whole_weights: Mapping[str, Tensor]) -> None:
    """All ranks call it. A shard that the loader has cut from those weights stays as it is."""
    for wrapped_name, parameter in model.named_parameters():
        if (whole := whole_weights.get(without_wrappers(wrapped_name))) is None:
            continue
        whole = whole.to(parameter.device)
        if hasattr(parameter, "ds_id"):
            from deepspeed.runtime.zero import GatheredParameters

            with GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(whole)
        elif isinstance(parameter, DTensor):
            if not torch.isin(parameter.full_tensor(), whole).all():
                parameter.copy_(
                    distribute_tensor(whole, parameter.device_mesh, parameter.placements)
                )
        elif parameter.shape == whole.shape:
            parameter.copy_(whole)
        elif not torch.isin(parameter, whole).all():
            parameter.copy_(shard_of(whole, wrapped_name, parameter.shape, dist.get_rank()))


def save_weights(model: Any, folder: str) -> None:
    """For `from_pretrained`. `save_pretrained` writes on the first rank alone."""
    from safetensors.torch import save_file

    model.config.to_json_file(f"{folder}/config.json")
    state = {name: each.clone().contiguous() for name, each in model.state_dict().items()}
    save_file(state, f"{folder}/model.safetensors", {"format": "pt"})


def whole_gradients(
    model: Any, whole_weights: Mapping[str, Tensor], engine: Any = None
) -> dict[str, Tensor]:
    """On the host. All ranks call it. A replica's gradient is this rank's own.

    `engine` is DeepSpeed's, if that has the gradients.
    """
    parts = {} if engine is None else {p.parameter: p for p in DEEPSPEED.gradients(engine)}
    found = {}
    for wrapped_name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        whole = whole_weights[name := without_wrappers(wrapped_name)]
        weights = (
            whole.to(parameter.device)
            if hasattr(parameter, "ds_id")
            else _gathered(parameter.detach())
        )
        if engine is not None:
            grad = _from_partitions(parts.get(parameter), weights, engine.seq_data_parallel_group)
        else:
            grad = (
                torch.zeros_like(weights) if parameter.grad is None else _gathered(parameter.grad)
            )
        found[name] = _in_place(grad.detach(), weights, whole.to(weights)).cpu()
    return found


def _from_partitions(part: GradientPart | None, like: Tensor, group: Any) -> Tensor:
    own = like.new_zeros(2, like.numel())
    if part is not None:
        held = slice(part.start, part.start + len(part.values))
        own[0, held], own[1, held] = part.values, 1
    dist.all_reduce(sums := own.clone(), group=group)
    return torch.where(own[1] > 0, own[0], sums[0] / sums[1].clamp(min=1)).view(like.shape)


def _gathered(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
    return whole


def places_in(whole: Tensor, weights: Tensor) -> Tensor:
    """Where each of these weights is in the whole, both flattened."""
    if weights.shape == whole.shape and weights.equal(whole):
        return torch.arange(whole.numel(), device=whole.device)
    ordered, order = whole.flatten().sort()
    places = order[torch.searchsorted(ordered, weights.flatten()).clamp(max=len(order) - 1)]
    if not whole.flatten()[places].equal(weights.flatten()):
        raise ValueError("a rank holds weights that are no part of the reference's")
    return places


def _in_place(grad: Tensor, weights: Tensor, whole: Tensor) -> Tensor:
    if weights.shape == whole.shape and weights.equal(whole):
        return grad.clone()
    places = places_in(whole, weights)
    sums = grad.new_zeros(2, whole.numel())
    sums[0, places], sums[1, places] = grad.flatten(), 1
    if weights.numel() < whole.numel():
        dist.all_reduce(sums)
    return (sums[0] / sums[1].clamp(min=1)).view(whole.shape)
