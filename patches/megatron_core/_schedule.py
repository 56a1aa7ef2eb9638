"""Where Megatron's schedules call the loss function and set the auxiliary losses' scales."""

import contextlib
from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Finding, Hook, Unsupported, target, unknown
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

MODULE, CALC_LOSS = "megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss"


def hook(wrapper: Callable[..., Any]) -> Hook:
    """Every pipeline stage comes through it after each forward pass."""
    return Hook(
        MODULE, CALC_LOSS, wrapper, takes=("model", "loss_func", "config", "num_microbatches")
    )


def router_scale(calc_loss: Any, *outputs: Any) -> tuple[float, int]:
    """Under per-token loss at TP=2 and CP=2, for a loss function that also returns `outputs`.

    The step's token count comes with it.
    """
    import torch

    scales: list[Any] = []
    with Trial(CALC_LOSS, MoEAuxLossAutoScaler=Blank(set_loss_scale=scales.append)) as trial:
        _, tokens = trial.copy(calc_loss)(
            model=Blank(),
            output_tensor=torch.ones(()),
            loss_func=lambda output: (output, *outputs),
            config=Blank(
                calculate_per_token_loss=True,
                num_moe_experts=2,
                tensor_model_parallel_size=2,
                context_parallel_size=2,
            ),
            vp_stage=None,
            collect_non_loss_data=False,
            num_microbatches=4,
            forward_data_store=[],
            cp_group_size=2,
            is_last_stage=True,
        )
        (scale,) = scales
        return float(scale), int(tokens)


def unless_it_makes_up(finding: Finding) -> Finding:
    """A weight that the router leaves out could come from the schedule instead."""
    if target(MODULE, CALC_LOSS) and _scales_per_token_losses():
        return unknown(f"{CALC_LOSS} scales the router's losses in a way that we do not know")
    return finding


@trial_of(MODULE, CALC_LOSS)
def _scales_per_token_losses(calc_loss: Any) -> bool:
    with contextlib.suppress(Unsupported):  # the router's own trial then stands
        return router_scale(calc_loss, 5, {})[0] != 1
    return False
