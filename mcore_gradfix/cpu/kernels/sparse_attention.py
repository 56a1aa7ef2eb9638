"""mcore-bridge's Triton kernel for Qwen4-Exp's sparse attention. Autograd differentiates it."""

from typing import Any

import torch
from torch import Tensor

from . import widened


def qsa_block_sparse_attention_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selected_blocks: Tensor,
    first_key: Tensor,
    last_key: Tensor,
    first_block: Tensor,
    first_token: Tensor,
    scale: float,
    block_size: int = 4,
) -> Tensor:
    """A query sees the keys of its selected blocks that lie in its range. Tokens come first."""
    key = torch.arange(len(k))
    block = first_block[:, None] + (key - first_token[:, None]) // block_size
    on_grid = block.clamp(0, selected_blocks.shape[1] - 1)
    seen = selected_blocks.gather(1, on_grid).bool() & (block == on_grid)
    seen &= (first_key[:, None] <= key) & (key <= last_key[:, None])

    keys, values = (widened(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = scale * torch.einsum("qhd,khd->hqk", widened(q), keys)
    # Not minus infinity: a query that another rank owns sees no key at all.
    weights = scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1) * seen
    return torch.einsum("hqk,khd->qhd", weights, values).contiguous().to(q.dtype)


def qsa_block_sparse_attention(q: Tensor, k: Tensor, v: Tensor, bits: Tensor, *rest: Any) -> Tensor:
    """Its form since mcore-bridge 1.8, with one bit for each block."""
    ranges, sizes = rest[:4], rest[6:]  # the two between them only serve to skip tiles
    selected = ((bits[..., None] >> torch.arange(32)) & 1).flatten(1)
    return qsa_block_sparse_attention_triton(q, k, v, selected, *ranges, *sizes)
