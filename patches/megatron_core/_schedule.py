"""Where Megatron's schedules call the loss function and set the auxiliary losses' scales."""

import contextlib
from collections.abc import Callable
from typing import Any

from mcore_gradfix.frameworks.megatron.models import unwrapped
from mcore_gradfix.patching import Examination, Hook, Unsupported, target, unknown
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

MODULE, CALC_LOSS = "megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss"


def hook(wrapper: Callable[..., Any]) -> Hook:
    """Every pipeline stage comes through it after each forward pass."""
    return Hook(
        MODULE, CALC_LOSS, wrapper, takes=("model", "loss_func", "config", "num_microbatches")
    )


def groups(model: Any) -> tuple[Any, Any, Any]:
    """The pipeline's, DP x CP and CP: the model's own where it keeps them."""
    import torch.distributed as dist
    from megatron.core import parallel_state

    def group(owner: Any, name: str, default: Callable[[], Any]) -> Any:
        own = getattr(owner, "__dict__", {}).get(name)
        if isinstance(own, dist.ProcessGroup):
            return own
        return default() if parallel_state.is_initialized() else None

    return (
        group(model, "pp_group", parallel_state.get_pipeline_model_parallel_group),
        group(model, "dp_cp_group", lambda: parallel_state.get_data_parallel_group(True)),
        group(model and unwrapped(model), "cp_group", parallel_state.get_context_parallel_group),
    )


def router_scale(calc_loss: Any, ranks: int, *outputs: Any) -> tuple[float, int]:
    """With the step's token count, under per-token loss, where TP and CP are both `ranks`.

    The loss function returns `outputs` after its loss.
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
                tensor_model_parallel_size=ranks,
                context_parallel_size=ranks,
            ),
            vp_stage=None,
            collect_non_loss_data=False,
            num_microbatches=4,
            forward_data_store=[],
            cp_group_size=ranks,
            is_last_stage=True,
        )
        (scale,) = scales
        return float(scale), int(tokens)


def unless_it_makes_up(finding: Examination) -> Examination:
    """A weight that the router leaves out could come from the schedule instead."""
    if target(MODULE, CALC_LOSS) and _scale_depends_on_the_layout():
        return unknown(f"{CALC_LOSS} scales the router's losses by the layout")
    return finding


@trial_of(MODULE, CALC_LOSS)
def _scale_depends_on_the_layout(calc_loss: Any) -> bool:
    with contextlib.suppress(Unsupported):  # the router's own trial then stands
        return router_scale(calc_loss, 2, 5, {}) != router_scale(calc_loss, 1, 5, {})
    return False
