"""Sum gradients over TP with sequence parallelism off.

Before 0.21 Megatron can sum a parameter only under SP, so its reduction is called a second time,
on these parameters alone and with SP on.
"""

import contextlib
import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ...patching.declaration import Unsupported
from ...patching.trial import Blank, Trial, trial_of
from .models import REDUCTION, REDUCTION_MODULE
from .sync import ALWAYS_SUM_TAG


@trial_of(REDUCTION_MODULE, REDUCTION)
def megatron_sums_without_sp(reduction: Any) -> bool | None:
    """Whether its reduction heeds the tag for that. `None` if it is code that we do not know."""
    import torch

    def is_summed(tag: str, sequence_parallel: bool) -> bool:
        parameter = torch.ones(1, requires_grad=True)
        vars(parameter).update({tag: True, "main_grad": (grad := torch.ones(1))})
        chunk = _view(Blank(ddp_config=Blank()), [parameter])
        trial.copy(reduction)([chunk], Blank(sequence_parallel=sequence_parallel), pair)
        return bool(grad == 2)

    pair = Blank(size=lambda: 2)
    collectives = {"all_reduce": lambda tensor, **_: tensor.mul_(2)}
    with (
        contextlib.suppress(Unsupported),
        Trial(
            REDUCTION, collectives, get_tensor_model_parallel_group_if_none=lambda _: pair
        ) as trial,
    ):
        if is_summed("sequence_parallel", sequence_parallel=True):  # or the trial shows nothing
            return is_summed(ALWAYS_SUM_TAG, sequence_parallel=False)
    return None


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
