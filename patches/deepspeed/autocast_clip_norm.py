"""Under ZeRO with fp16 autocast, take the `GradScaler`'s scale off the norm before clipping.

Gradients are clipped while they carry that scale, and unscaled afterwards. So nearly every step is
clipped, and has the norm of the threshold over the scale.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
)

from ._engine import NEWEST, ZERO, ZERO3, ZERO3_MODULE, ZERO_MODULE

_UNSCALED = "_gradfix_unscaled_norm"


def _clip(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    scaler = vars(optimizer).get("torch_autocast_gradscaler")
    if scaler is None or not optimizer.clip_grad > 0 or not _is_still_scaled(optimizer, scaler):
        return wrapped(optimizer, *args, **kwargs)
    norm = arguments(wrapped, optimizer, *args, **kwargs)["total_norm"]
    # Upstream passes one norm for all groups, but the scaler updates its scale after each group.
    if optimizer._global_grad_norm is not vars(optimizer).get(_UNSCALED):
        # Under offload the norm is on the host, where upstream has waited for it.
        unscaled = norm / scaler._get_scale_async().to(norm.device).reshape(())
        optimizer._global_grad_norm = vars(optimizer)[_UNSCALED] = unscaled.where(norm >= 0, norm)
    context.note("fp16 autocast clips by the norm without its loss scale", log=True)
    changes = {"total_norm": optimizer._global_grad_norm}
    return call_with(wrapped, changes, optimizer, *args, **kwargs)


def _is_still_scaled(optimizer: Any, scaler: Any) -> bool:
    """Neither upstream's own loss scale nor `unscale_` has accounted for it."""
    state = scaler._per_optimizer_states.get(id(optimizer.optimizer))
    is_unscaled = state is not None and state["stage"].name == "UNSCALED"
    return optimizer.loss_scale == 1 and scaler._scale is not None and not is_unscaled


PATCH = Patch(
    name="autocast_clip_norm",
    fault="Gradients are clipped while they carry the loss scale, so the step all but vanishes",
    trigger="torch_autocast in fp16 with ZeRO and clipping",
    symptom=Symptom(("norm",), needs=("ZeRO-1|ZeRO-2|ZeRO-3",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.17.2", NEWEST),
    hooks=tuple(
        Hook(module, f"{name}.unscale_and_clip_grads", _clip, takes=("total_norm",))
        for module, name in ((ZERO_MODULE, ZERO), (ZERO3_MODULE, ZERO3))
    ),
)
