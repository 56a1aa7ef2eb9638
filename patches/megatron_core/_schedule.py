"""Where Megatron's schedules call the loss function and set the auxiliary losses' scales."""

from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Hook

MODULE, CALC_LOSS = "megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss"


def hook(wrapper: Callable[..., Any]) -> Hook:
    """Every pipeline stage comes through it after each forward pass."""
    return Hook(
        MODULE, CALC_LOSS, wrapper, takes=("model", "loss_func", "config", "num_microbatches")
    )
