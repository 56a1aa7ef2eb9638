"""Which part of a whole tensor a rank holds, by shapes alone: the tags are under test."""

from collections.abc import Sequence

import torch
from torch import Tensor


def shard_number(whole: Tensor, shard: Tensor, rank: int) -> int:
    """Ranks with the same number hold replicas: TP and ETP vary fastest."""
    return rank % (whole.numel() // shard.numel()) if shard.numel() else 0


def shard_of(
    whole: Tensor, name: str, shape: torch.Size, rank: int, sections: Sequence[int] = (1,)
) -> Tensor:
    """The part of `whole` that has `shape` on global rank `rank`."""
    if whole.shape == shape:
        return whole
    split = [dim for dim, (a, b) in enumerate(zip(shape, whole.shape, strict=False)) if a != b]
    if len(shape) != whole.dim() or len(split) != 1 or whole.shape[split[0]] % shape[split[0]]:
        raise ValueError(f"{name} is {list(shape)}, which is no shard of {list(whole.shape)}")
    dim = split[0]
    ranks = whole.shape[dim] // shape[dim]
    sizes = [len(whole) * size // sum(sections) for size in sections]
    stacked = whole.split(sizes) if dim == 0 else (whole,)
    return torch.cat([part.chunk(ranks, dim)[rank % ranks] for part in stacked], dim)
