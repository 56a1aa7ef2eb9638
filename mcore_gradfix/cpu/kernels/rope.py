"""Rotary position embedding. Its backward pass is the transposed rotation."""

from typing import Any

import torch
from torch import Tensor

from . import refuse, widened
from .packed import thd_get_partitioned_indices


def _angles(
    x: Tensor, table: Tensor, layout: Any, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int
) -> Tensor:
    """The table's row for each token, of which a context-parallel rank holds two chunks."""
    from transformer_engine.pytorch.cpp_extensions.fused_attn import QKVFormat

    batch_first = layout == QKVFormat["bshd"]
    if layout != QKVFormat["thd"]:
        cu_seqlens = torch.tensor([0, cp_size * x.shape[int(batch_first)]])
    assert cu_seqlens is not None
    positions = torch.cat([torch.arange(length) for length in cu_seqlens.diff().tolist()])
    if cp_size > 1:
        own = thd_get_partitioned_indices(cu_seqlens, len(positions), cp_size, cp_rank)
        positions = positions[own]
    angles = table[positions]
    return angles[:, 0] if batch_first or x.dim() == 3 else angles


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    pair_axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, shape).unbind(pair_axis)
    return torch.stack((-second, first), pair_axis).flatten(-2)


def _rotate(x: Tensor, angles: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    head, tail = widened(x[..., : angles.shape[-1]]), x[..., angles.shape[-1] :]
    if transposed:
        turned = -_quarter_turn(head * angles.sin(), interleaved)
    else:
        turned = _quarter_turn(head, interleaved) * angles.sin()
    return torch.cat(((head * angles.cos() + turned).to(x.dtype), tail), -1)


def fused_rope_forward(
    x: Tensor, table: Tensor, starts: Tensor | None, layout: Any, interleaved: bool, *sharing: Any
) -> Tensor:
    refuse("fused_rope_forward", start_positions=starts)
    return _rotate(x, _angles(x, table, layout, *sharing), interleaved, transposed=False)


def fused_rope_backward(grad: Tensor, table: Tensor, *arguments: Any) -> Tensor:
    layout, interleaved, *sharing = arguments[-5:]  # newer releases put start positions first
    return _rotate(grad, _angles(grad, table, layout, *sharing), interleaved, transposed=True)
