"""The optimizer's kernels. Each takes parallel lists of tensors and works in place."""

from collections.abc import Sequence
from typing import Any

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


@torch.no_grad()
def multi_tensor_adam_param_remainder(
    chunk_size: int, overflow: Tensor, lists: TensorLists, *settings: Any
) -> None:
    """In place of master weights, it has the signed 16 bits that each bf16 parameter lacks."""
    grads, params, means, variances, remainders = lists
    pairs = [(p.view(torch.int16), rest) for p, rest in zip(params, remainders, strict=True)]
    bits = [(high.int() << 16) + low for high, low in pairs]
    masters = [each.view(torch.float32) for each in bits]
    multi_tensor_adam(chunk_size, overflow, (grads, masters, means, variances), *settings)
    for (high, low), each in zip(pairs, bits, strict=True):
        low.copy_(each.to(torch.int16))
        high.copy_((each - low) >> 16)


@torch.no_grad()
def multi_tensor_sgd(
    chunk_size: int,
    overflow: Tensor,
    lists: TensorLists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    is_first_step: bool,
    decays_after_momentum: bool,
    scale: float,
) -> None:
    """`lists` holds gradients, parameters, momenta and, optionally, copies in half precision."""
    for grad, param, velocity, *copies in zip(*lists, strict=True):
        decay = weight_decay * widened(param)
        step = scale * widened(grad) + (0 if decays_after_momentum else decay)
        if momentum:
            velocity.copy_(step if is_first_step else momentum * velocity + (1 - dampening) * step)
            step = step + momentum * velocity if nesterov else velocity
        stepped = widened(param) - lr * (step + (decay if decays_after_momentum else 0))
        for target in (param, *copies):
            target.copy_(stepped)
