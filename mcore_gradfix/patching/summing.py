"""Sum gradients over TP with sequence parallelism off.

Before 0.21 Megatron can sum a parameter only under SP, so its reduction is called a second time,
on these parameters alone and with SP on.
"""

import copy
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ..sync import ALWAYS_SUM_TAG
from .introspection import mentions
from .models import REDUCTION, REDUCTION_MODULE


def megatron_sums_without_sp() -> bool:
    return mentions(getattr(sys.modules[REDUCTION_MODULE], REDUCTION, None), ALWAYS_SUM_TAG)


def sum_over_tp(
    reduction: Any, parameters: Mapping[Any, list[Any]], config: Any, /, *args: Any, **kwargs: Any
) -> None:
    """`parameters` are by model chunk, and tagged to be summed."""
    if views := [_view(chunk, summed) for chunk, summed in parameters.items() if summed]:
        with_sp = copy.copy(config)
        with_sp.sequence_parallel = True
        reduction(views, with_sp, *args, **kwargs)


def _view(chunk: Any, parameters: list[Any]) -> Any:
    named = [("", parameter) for parameter in parameters]
    return SimpleNamespace(ddp_config=chunk.ddp_config, named_parameters=lambda: named)
