"""LayerNorm and RMSNorm over the last dimension. RMSNorm is LayerNorm without mean and bias."""

from typing import Any

import torch
from torch import Tensor

from . import refuse, torch_dtype, widened


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return widened(weight) + 1 if zero_centered else widened(weight)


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
    wide = widened(x)
    inverse_std = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    result = wide * inverse_std * _gain(weight, zero_centered)
    return _output(result, out, torch_dtype(out_dtype, x.dtype)), None, inverse_std.flatten()


def rmsnorm_bwd(
    grad: Tensor,
    x: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, Tensor]:
    grad, inverse_std = _rows(grad), inverse_std.view(-1, 1)
    normalized, grad_normalized = _rows(x) * inverse_std, grad * _gain(weight, zero_centered)
    along_x = (grad_normalized * normalized).mean(-1, keepdim=True)
    grad_x = (grad_normalized - normalized * along_x) * inverse_std
    return grad_x.view_as(x).to(x.dtype), (grad * normalized).sum(0).to(weight.dtype)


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
    scaled, _, inverse_std = rmsnorm_fwd(
        widened(x) - mean, weight, eps, None, None, None, sm_margin, zero_centered
    )
    return _output(scaled + bias, out, torch_dtype(out_dtype, x.dtype)), mean.flatten(), inverse_std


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
    grad_x, grad_weight = rmsnorm_bwd(grad, centered, inverse_std, weight, sm_margin, zero_centered)
    grad_x = grad_x - grad_x.mean(-1, keepdim=True)
    return grad_x.view_as(x).to(x.dtype), grad_weight, grad.sum(0).to(weight.dtype)
