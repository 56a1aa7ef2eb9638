"""Without ZeRO, take no step on zero gradients as the 16-bit optimizer is built.

That step is there to allocate the optimizer's state, but Adam counts it. Its bias correction is
then one step ahead, so the first update is 0.74 times its size with the usual betas. Weight decay
is applied once more too. With the patch, the state is allocated in the first real step.

The 1-bit optimizers keep the step, which is how they set themselves up.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    live_instances,
    overridden,
    target,
)

from ._engine import FUSED, FUSED_MODULE, NEWEST, OLDEST, UNFUSED, UNFUSED_MODULE

_WRAPPERS = (FUSED_MODULE, FUSED), (UNFUSED_MODULE, UNFUSED)


def _allocate(context: Context, wrapped: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = wrapper.optimizer
    if hasattr(optimizer, "comm_backend_name"):
        return wrapped(wrapper, *args, **kwargs)

    def skip(*_: Any, **__: Any) -> None:
        if any(each.get("betas") or each.get("weight_decay") for each in optimizer.param_groups):
            context.note("the optimizer takes no step before the first real one", log=True)

    with overridden(optimizer, "step", skip):
        return wrapped(wrapper, *args, **kwargs)


def _catch_up(context: Context) -> None:
    """The count can still be taken back, but not that one step of weight decay."""
    for wrapper in (each for place in _WRAPPERS for each in live_instances(target(*place))):
        optimizer = wrapper.optimizer
        if not getattr(wrapper, "loss_scale_config", wrapper).cur_iter and not hasattr(
            optimizer, "comm_backend_name"
        ):
            for counter in (*optimizer.state.values(), *optimizer.param_groups):
                if counter.get("step") == 1:
                    counter["step"] = 0 * counter["step"]
                    context.note("the optimizer counts no step before the first real one", log=True)


PATCH = Patch(
    name="zero0_dummy_step",
    fault="Adam counts a step that was never taken, so its first updates have the wrong size",
    trigger="ZeRO-0 in fp16, or from 0.17.6 in bf16",
    harm=Harm.FEW_UPDATES_OFF,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    idempotent=True,
    hooks=tuple(
        Hook(module, f"{wrapper}.initialize_optimizer_states", _allocate, takes=("self",))
        for module, wrapper in _WRAPPERS
    ),
    catch_up=_catch_up,
)
