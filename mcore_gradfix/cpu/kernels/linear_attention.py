"""flash-linear-attention's kernels, on `[batch, token, ...]`. Autograd differentiates them.

The recurrences are solved for all tokens at once, which at toy size beats any loop.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import refuse, widened


def l2norm(x: Tensor, eps: float = 1e-6, dim: int = -1) -> Tensor:
    wide = widened(x)
    return (wide * torch.rsqrt(wide.square().sum(dim, keepdim=True) + eps)).to(x.dtype)


def _positions(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's place in its own sequence."""
    batch, tokens = x.shape[:2]
    index = torch.arange(tokens)
    if cu_seqlens is None:
        return index
    if batch != 1 or int(cu_seqlens[0]) != 0 or int(cu_seqlens[-1]) != tokens:
        raise ValueError(
            f"cu_seqlens {cu_seqlens.tolist()} must cover one row of tokens, "
            f"and the batch is {batch} by {tokens}"
        )
    return index - cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`weight` is `[channel, tap]`, and its last tap meets the present token."""
    refuse("causal_conv1d", other_activations=activation not in (None, "silu", "swish"), **others)
    taps = weight.shape[-1]
    windows = functional.pad(widened(x), (0, 0, taps - 1, 0)).unfold(1, taps, 1)
    in_sequence = torch.arange(taps - 1, -1, -1) <= _positions(x, cu_seqlens)[:, None, None]
    y = (windows * in_sequence * weight).sum(-1)
    y = y if bias is None else y + bias
    return (functional.silu(y) if activation else y).to(x.dtype), None


def _decay(g: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[batch, head, i, j]`: how much of what token j wrote is left at token i."""
    index = torch.arange(g.shape[1])
    age = index[:, None] - index
    remembered = (age >= 0) & (age <= _positions(g, cu_seqlens)[:, None])
    total = g.double().cumsum(1).mT  # in fp32, the differences of long sums would be noise
    return (total[..., None] - total[..., None, :]).masked_fill(~remembered, -torch.inf).exp()


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return widened(x).transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1)


def _read(q: Tensor, k: Tensor, written: Tensor, decay: Tensor, scale: float | None) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return (scale * (q @ k.mT * decay) @ written).transpose(1, 2).contiguous()


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The state decays by `exp(g)`, then moves what it holds for `k` towards `v` by `beta`."""
    refuse("chunk_gated_delta_rule", **others)
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    queries, keys, values, rate = (_heads_first(x, v.shape[2]) for x in (q, k, v, beta[..., None]))
    decay = _decay(g, cu_seqlens).to(values.dtype)
    # A token writes its value less what earlier writes already say: a triangular system.
    overlap = (rate * (keys @ keys.mT) * decay).tril(-1)
    written = torch.linalg.solve_triangular(overlap, rate * values, upper=False, unitriangular=True)
    return _read(queries, keys, written, decay, scale).to(v.dtype), None


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The state decays by `exp(g)`, then adds `v` under `k`."""
    refuse("fused_recurrent_simple_gla", **others)
    queries, keys, values = (_heads_first(x, v.shape[2]) for x in (q, k, v))
    decay = _decay(g, cu_seqlens).to(values.dtype)
    return _read(queries, keys, values, decay, scale).to(v.dtype), None
