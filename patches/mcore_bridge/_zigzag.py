"""Where a CP rank's tokens lie in their sequences, worked out on the device.

A sequence is cut into 2 x CP chunks, and rank `r` has chunk `r` and the `r`th from the end.
mcore-bridge's own helpers copy the bounds of packed sequences to the host, which stalls the device.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.packing import places as places


def gathered(part: Any, order: Any, group: Any) -> Any:
    """The whole batch, from this rank's `part` of it. `order` is what `places` gave."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    by_rank = gather_from_sequence_parallel_region(part.contiguous(), group=group)
    return by_rank.index_select(0, order.flatten().argsort())
