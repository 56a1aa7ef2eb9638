"""Average complete gradients inside the all-reduce that sums the partial ones.

Megatron would give them one of their own. Dividing by a power of two rounds nothing, so a sum and
then a division is the same average. Only what a patch has tagged is folded.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .reduction import heeds_the_tags
from .sync import Sync, averaged_by_a_patch, set_sync


@contextlib.contextmanager
def averages_in_the_sum(model: list[Any], config: Any, tp_group: Any) -> Iterator[None]:
    """Around Megatron's reduction over `tp_group`."""
    try:
        folded = _foldable(model, config, tp_group)
    except (AttributeError, TypeError):  # another wrapper than DDP, such as FSDP's, or no group
        folded = []
    for parameter in folded:
        set_sync(parameter, Sync.SUM)
    try:
        yield
    finally:
        for parameter in folded:
            set_sync(parameter, Sync.AVERAGE)
    if folded:
        import torch

        torch._foreach_div_([each.main_grad for each in folded], tp_group.size())


def _foldable(model: list[Any], config: Any, tp_group: Any) -> list[Any]:
    if not config.sequence_parallel:
        return []  # there may be no sum
    if (tp := tp_group.size()) == 1 or tp.bit_count() > 1:
        return []
    buffers = [each for ddp in model for each in (*ddp.expert_parallel_buffers, *ddp.buffers)]
    # A sum could overflow in fp16, and a mix of dtypes would be widened.
    if {str(each.grad_dtype) for each in buffers} not in ({"torch.float32"}, {"torch.bfloat16"}):
        return []
    averaged = [p for buffer in buffers for p in averaged_by_a_patch(buffer.params)]
    trained = [parameter for parameter in averaged if parameter.requires_grad]
    return trained if trained and heeds_the_tags() else []
