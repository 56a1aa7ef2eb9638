"""LayerNorm and RMSNorm over the last dimension. RMSNorm is LayerNorm without mean and bias."""

from typing import Any

import torch
from torch import Tensor

from . import refuse, torch_dtype, widened

__all__ = ["layernorm_bwd", "layernorm_fwd", "rmsnorm_bwd", "rmsnorm_fwd"]


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return widened(weight) + 1 if zero_centered else widened(weight)


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse_std = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * inverse_std, inverse_std.flatten()


def _normalize_backward(
    grad: Tensor, x: Tensor, inverse_std: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and the gain, for `[tokens, width]` inputs."""
    inverse_std = inverse_std.view(-1, 1)
    normalized = x * inverse_std
    grad_normalized = grad * gain
    along_x = (grad_normalized * normalized).mean(-1, keepdim=True)
    return (grad_normalized - normalized * along_x) * inverse_std, (grad * normalized).sum(0)


def _rows(tensor: Tensor) -> Tensor:
    return widened(tensor).reshape(-1, tensor.shape[-1])


def _output(result: Tensor, out: Tensor | None, dtype: torch.dtype) -> Tensor:
    return result.to(dtype) if out is None else out.copy_(result)


def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor | None,
    quantizer: Any,
    out_dtype: Any,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, None, Tensor]:
    refuse("rmsnorm_fwd", quantization=quantizer)
    normalized, inverse_std = _normalize(widened(x), eps)
    result = normalized * _gain(weight, zero_centered)
    return _output(result, out, torch_dtype(out_dtype, x.dtype)), None, inverse_std


def rmsnorm_bwd(
    grad: Tensor,
    x: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, Tensor]:
    gain = _gain(weight, zero_centered)
    grad_x, grad_weight = _normalize_backward(_rows(grad), _rows(x), inverse_std, gain)
    return grad_x.view_as(x).to(x.dtype), grad_weight.to(weight.dtype)


def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Tensor | None,
    quantizer: Any,
    out_dtype: Any,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    refuse("layernorm_fwd", quantization=quantizer)
    mean = widened(x).mean(-1, keepdim=True)
    normalized, inverse_std = _normalize(widened(x) - mean, eps)
    result = normalized * _gain(weight, zero_centered) + bias
    return _output(result, out, torch_dtype(out_dtype, x.dtype)), mean.flatten(), inverse_std


def layernorm_bwd(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, centered = _rows(grad), _rows(x) - mean.view(-1, 1)
    gain = _gain(weight, zero_centered)
    grad_centered, grad_weight = _normalize_backward(grad, centered, inverse_std, gain)
    grad_x = grad_centered - grad_centered.mean(-1, keepdim=True)
    return grad_x.view_as(x).to(x.dtype), grad_weight.to(weight.dtype), grad.sum(0).to(weight.dtype)
