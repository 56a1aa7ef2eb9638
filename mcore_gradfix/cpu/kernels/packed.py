"""What ring attention needs for packed sequences, of which each rank holds two halves.

Softmax statistics are `[head, token]`. Everything else has its tokens first.
"""

from typing import Any

import torch
from torch import Tensor

from . import refuse, widened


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


def thd_out_correction(out: Tensor, step_out: Tensor, *arguments: Any) -> None:
    """Adds one step's output, weighted by its share of the softmax.

    Newer releases merge as they go, and first pass the statistics that `out` has so far.
    """
    *earlier_lse, lse, step_lse, cu_seqlens, only_second_half, packed = arguments
    refuse("thd_out_correction", padded_statistics=not packed)
    tokens = _half(cu_seqlens, 1) if only_second_half else torch.arange(int(cu_seqlens[-1]))

    def share(part_lse: Tensor) -> Tensor:
        return torch.exp(part_lse - lse[:, tokens]).T[..., None]

    so_far = widened(out[tokens]) * (share(earlier_lse[0][:, tokens]) if earlier_lse else 1)
    merged = so_far + share(step_lse[:, : len(tokens)]) * step_out[: len(tokens)]
    out[tokens] = merged.to(out.dtype)


def thd_grad_correction(
    grad: Tensor, step_grad: Tensor, cu_seqlens: Tensor, first_half: str, second_half: str
) -> None:
    """The step has the halves to "add" or "copy", and lacks one that is "none" or to "zero"."""
    dim = grad.dim() - 3
    merges = {"add": grad.index_add_, "copy": grad.index_copy_}
    for which, action in enumerate((first_half, second_half)):
        tokens = _half(cu_seqlens, which)
        if action == "zero":
            grad.index_fill_(dim, tokens, 0)
        elif action != "none":
            whole = first_half in merges and second_half in merges
            in_step = tokens if whole else torch.arange(len(tokens))
            merges[action](dim, tokens, step_grad.index_select(dim, in_step))


def _rank_order(cu_seqlens: Tensor, cp_size: int, total_tokens: int) -> Tensor:
    ranks = range(cp_size)
    return torch.cat(
        [thd_get_partitioned_indices(cu_seqlens, total_tokens, cp_size, r) for r in ranks]
    )


def thd_sequence_order_to_cp_rank_order(
    x: Tensor, cu_seqlens: Tensor, cp_size: int, total_tokens: int
) -> Tensor:
    return x[_rank_order(cu_seqlens, cp_size, total_tokens)]


def thd_cp_rank_order_to_sequence_order(
    x: Tensor, cu_seqlens: Tensor, cp_size: int, total_tokens: int
) -> Tensor:
    return x[_rank_order(cu_seqlens, cp_size, total_tokens).argsort()]


def thd_copy_valid_tokens_from_per_split_to_rank_local(
    target: Tensor, source: Tensor, cu_seqlens_padded: Tensor, cu_seqlens: Tensor
) -> None:
    for start, length in zip(cu_seqlens_padded.tolist(), cu_seqlens.diff().tolist(), strict=False):
        target[start : start + length] = source[start : start + length]
