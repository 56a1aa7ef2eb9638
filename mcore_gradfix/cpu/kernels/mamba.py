"""mamba_ssm's training kernel for Mamba 2, and its gated norm. Autograd differentiates them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import refuse, widened
from .linear_attention import causal_conv1d, fused_recurrent_simple_gla


class RMSNorm(nn.Module):
    """Each group of channels has its own scale."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        **placement: Any,
    ) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size or hidden_size
        self.weight = nn.Parameter(torch.ones(hidden_size, **placement))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        refuse("Mamba's RMSNorm", a_gate=z is not None)  # in training, the scan has applied it
        groups = widened(x).unflatten(-1, (-1, self.group_size))
        normed = functional.rms_norm(groups, (self.group_size,), eps=self.eps)
        return (normed.flatten(-2) * self.weight).to(x.dtype)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    seq_idx: Tensor | None = None,
    activation: str = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    **others: Any,
) -> Tensor:
    """The state decays by `exp(A * dt)`, adds `dt * x` under `B`, and is read with `C`."""
    refuse("mamba_split_conv1d_scan_combined", **others)
    heads, channels = len(A), len(conv1d_weight)
    width = heads * (headdim or D.shape[1])
    gate, mixed, dt = widened(zxbcdt).split((width, channels, heads), dim=-1)
    cu_seqlens = None
    if seq_idx is not None:
        lengths = seq_idx.flatten().unique_consecutive(return_counts=True)[1]
        cu_seqlens = functional.pad(lengths.cumsum(0), (1, 0))
    mixed, _ = causal_conv1d(
        mixed, conv1d_weight, conv1d_bias, activation=activation, cu_seqlens=cu_seqlens
    )
    x = mixed[..., :width].unflatten(-1, (heads, -1))
    keys, queries = mixed[..., width:].unflatten(-1, (2, ngroups, -1)).unbind(-3)
    dt = functional.softplus(dt + dt_bias)
    read, _ = fused_recurrent_simple_gla(
        queries, keys, x * dt[..., None], A * dt, scale=1.0, cu_seqlens=cu_seqlens
    )
    y: Tensor = (read + x * D.reshape(heads, -1)).flatten(-2)
    return (y * functional.silu(gate)).to(zxbcdt.dtype)


def mamba_chunk_scan_combined(*args: Any, **kwargs: Any) -> None:
    refuse("Mamba", a_separate_scan=True)
