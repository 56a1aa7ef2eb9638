"""What ring attention needs for packed sequences, of which each rank holds two halves.

Softmax statistics are `[head, token]`. Everything else has its tokens first.
"""

import torch
from torch import Tensor

from . import refuse, widened

__all__ = [
    "thd_get_partitioned_indices",
    "thd_grad_correction",
    "thd_out_correction",
    "thd_read_half_tensor",
    "thd_read_second_half_lse",
    "thd_second_half_lse_correction",
]


def _chunks(cu_seqlens: Tensor, count: int, wanted: tuple[int, ...]) -> Tensor:
    """Cuts each sequence into `count` equal chunks, and lists the tokens of the wanted ones."""
    indices: list[int] = []
    for start, length in zip(cu_seqlens.tolist(), cu_seqlens.diff().tolist(), strict=False):
        size, left_over = divmod(length, count)
        if left_over:
            raise ValueError(f"a packed sequence of {length} tokens has no {count} equal chunks")
        for chunk in wanted:
            indices += range(start + chunk * size, start + (chunk + 1) * size)
    return torch.tensor(indices, dtype=torch.long)


def _half(cu_seqlens: Tensor, which: int) -> Tensor:
    return _chunks(cu_seqlens, 2, (which,))


def _gather(x: Tensor, dim: int, indices: Tensor, size: int) -> Tensor:
    """Tokens after the last sequence keep their room in the result."""
    result = x.new_zeros(*x.shape[:dim], size, *x.shape[dim + 1 :])
    result.narrow(dim, 0, len(indices)).copy_(x.index_select(dim, indices))
    return result


def thd_get_partitioned_indices(
    cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int
) -> Tensor:
    """An early and a late chunk of each sequence, so that causal attention costs each the same."""
    refuse(
        "thd_get_partitioned_indices",
        tokens_after_the_last_sequence=int(cu_seqlens[-1]) != total_tokens,
    )
    return _chunks(cu_seqlens, 2 * world_size, (rank, 2 * world_size - 1 - rank)).int()


def thd_read_half_tensor(x: Tensor, cu_seqlens: Tensor, which: int) -> Tensor:
    dim = x.dim() - 3  # keys and values may come stacked
    return _gather(x, dim, _half(cu_seqlens, which), x.shape[dim] // 2)


def thd_read_second_half_lse(lse: Tensor, cu_seqlens: Tensor, packed: bool, size: int) -> Tensor:
    refuse("thd_read_second_half_lse", padded_statistics=not packed)
    return _gather(lse, 1, _half(cu_seqlens, 1), size)


def thd_second_half_lse_correction(
    lse: Tensor, step_lse: Tensor, cu_seqlens: Tensor, packed: bool
) -> None:
    refuse("thd_second_half_lse_correction", padded_statistics=not packed)
    tokens = _half(cu_seqlens, 1)
    lse[:, tokens] = torch.logaddexp(lse[:, tokens], step_lse[:, : len(tokens)].to(lse.dtype))


def thd_out_correction(
    out: Tensor,
    step_out: Tensor,
    lse: Tensor,
    step_lse: Tensor,
    cu_seqlens: Tensor,
    only_second_half: bool,
    packed: bool,
) -> None:
    """Adds one step's output, weighted by its share of the softmax."""
    refuse("thd_out_correction", padded_statistics=not packed)
    tokens = _half(cu_seqlens, 1) if only_second_half else torch.arange(int(cu_seqlens[-1]))
    share = (step_lse[:, : len(tokens)] - lse[:, tokens]).exp().T[..., None]
    out[tokens] = (widened(out[tokens]) + share * step_out[: len(tokens)]).to(out.dtype)


def thd_grad_correction(
    grad: Tensor, step_grad: Tensor, cu_seqlens: Tensor, first_half: str, second_half: str
) -> None:
    """Each half is to "add", "copy" or be left at "none", in which case the step lacks it."""
    dim = grad.dim() - 3
    for which, action in enumerate((first_half, second_half)):
        if action == "none":
            continue
        tokens = _half(cu_seqlens, which)
        if "none" in (first_half, second_half):
            part = step_grad.narrow(dim, 0, len(tokens))
        else:
            part = step_grad.index_select(dim, tokens)
        {"add": grad.index_add_, "copy": grad.index_copy_}[action](dim, tokens, part)
