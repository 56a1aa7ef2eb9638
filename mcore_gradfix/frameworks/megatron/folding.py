"""Average complete gradients inside the all-reduce that sums the partial ones.

Megatron would give them one of their own. Dividing by a power of two rounds nothing, so a sum and
then a division is the same average. Only what a patch has tagged is folded.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .sync import Sync, is_averaged_by_a_patch, set_sync


@contextlib.contextmanager
def averages_in_the_sum(model: list[Any], config: Any) -> Iterator[None]:
    """Around Megatron's reduction over TP."""
    folded = _foldable(model, config)
    for parameter in folded:
        set_sync(parameter, Sync.SUM)
    try:
        yield
    finally:
        for parameter in folded:
            set_sync(parameter, Sync.AVERAGE)
    if folded:
        import torch

        torch._foreach_div_([each.main_grad for each in folded], _tp(model))


def _tp(model: list[Any]) -> int:
    """FSDP's wrappers keep no group, and have no plain `main_grad` either."""
    sizes = {group.size() if (group := vars(chunk).get("tp_group")) else 1 for chunk in model}
    return sizes.pop() if len(sizes) == 1 else 1


def _foldable(model: list[Any], config: Any) -> list[Any]:
    if not getattr(config, "sequence_parallel", False):
        return []  # there may be no sum
    tp = _tp(model)
    if tp == 1 or tp.bit_count() > 1 or not all(hasattr(each, "bucket_groups") for each in model):
        return []
    buffers = [each for ddp in model for each in (*ddp.buffers, *ddp.expert_parallel_buffers)]
    # A sum could overflow in fp16, and a mix of dtypes would be widened.
    if {str(each.grad_dtype) for each in buffers} not in ({"torch.float32"}, {"torch.bfloat16"}):
        return []
    averaged = (p for buffer in buffers for p in buffer.params if is_averaged_by_a_patch(p))
    return [parameter for parameter in averaged if parameter.requires_grad]
