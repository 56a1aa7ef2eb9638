"""Megatron's small extension for recomputing an output whose memory it has freed."""

from torch import Tensor


def share_storage(freed: Tensor, recomputed: Tensor) -> None:
    """A copy serves, since nothing writes to either afterwards."""
    source = recomputed.untyped_storage()
    freed.untyped_storage().resize_(source.nbytes()).copy_(source)
