"""Sum gradients over TP with sequence parallelism off.

Before 0.21 Megatron can sum a parameter only under SP, so its reduction is called a second time,
on these parameters alone and with SP on.
"""

import copy
from collections.abc import Mapping
from typing import Any

from .reduction import megatron_sums_without_sp as megatron_sums_without_sp
from .reduction import view_of


def sum_over_tp(
    reduction: Any, parameters: Mapping[Any, list[Any]], config: Any, /, *args: Any, **kwargs: Any
) -> None:
    """`parameters` are by model chunk, and tagged to be summed."""
    if views := [view_of(chunk, summed) for chunk, summed in parameters.items() if summed]:
        with_sp = copy.copy(config)
        with_sp.sequence_parallel = True
        reduction(views, with_sp, *args, **kwargs)
