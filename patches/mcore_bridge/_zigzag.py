"""Where a CP rank's tokens lie in their sequences, worked out on the device.

A sequence is cut into 2 x CP chunks, and rank `r` has chunk `r` and the `r`th from the end.
mcore-bridge's own helpers copy the bounds of packed sequences to the host, which stalls the device.
"""

from typing import Any


def places(tokens: int, ranks: int, bounds: Any, device: Any) -> Any:
    """For each rank's `tokens`, their places in the whole batch. `bounds` are its sequences'."""
    import torch

    own = torch.arange(tokens, device=device)
    whole = torch.arange(2, device=device) * (tokens * ranks)
    # What lies past the last sequence is padding, and is cut like one more.
    local = torch.cat([whole[:1] if bounds is None else bounds.long(), whole[1:]]) // ranks
    sequence = torch.bucketize(own, local, right=True) - 1
    start, chunk = local[sequence], (local[sequence + 1] - local[sequence]) // 2
    rank = torch.arange(ranks, device=device)[:, None]
    skipped = torch.where(own - start < chunk, rank, 2 * ranks - 2 - rank)
    return start * ranks + skipped * chunk + own - start


def gathered(part: Any, order: Any, group: Any) -> Any:
    """The whole batch, from this rank's `part` of it. `order` is what `places` gave."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    by_rank = gather_from_sequence_parallel_region(part.contiguous(), group=group)
    return by_rank.index_select(0, order.flatten().argsort())
