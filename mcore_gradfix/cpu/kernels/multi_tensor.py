"""The optimizer's kernels. Each takes parallel lists of tensors and works in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import widened

TensorLists = Sequence[Sequence[Tensor]]


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, overflow: Tensor, lists: TensorLists, per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    norms = torch.stack([widened(tensor).norm() for tensor in lists[0]])
    return norms.norm().reshape(1), norms if per_tensor else norms.new_empty(0)


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, overflow: Tensor, lists: TensorLists, scale: float | Tensor
) -> None:
    for source, target in zip(*lists, strict=True):
        if not source.isfinite().all():
            overflow.fill_(1)
        target.copy_(widened(source) * float(scale))


multi_tensor_scale_tensor = multi_tensor_scale


@torch.no_grad()
def multi_tensor_adam(
    chunk_size: int,
    overflow: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    decoupled_decay: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """`lists` holds gradients, parameters, both moments and, optionally, fp32 master weights."""
    correction1, correction2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    for grad, param, mean, variance, *master in zip(*lists, strict=True):
        weight = widened(master[0] if master else param)
        grad = widened(grad) if decoupled_decay else widened(grad) + weight_decay * weight
        mean.lerp_(grad, 1 - beta1)
        variance.lerp_(grad.square(), 1 - beta2)
        update = (mean / correction1) / ((variance / correction2).sqrt() + eps)
        if decoupled_decay:
            update += weight_decay * weight
        stepped = weight - lr * update
        for target in (param, *master):
            target.copy_(stepped)
