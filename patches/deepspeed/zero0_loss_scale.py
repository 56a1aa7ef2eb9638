"""Without ZeRO, multiply the loss's gradient by the loss scale that the optimizer divides by.

The engine no longer calls the `backward` of its fp16 wrappers, which did that. Up to 0.18.5 the
unfused wrapper has a loss scale in bf16 too.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    arguments,
    call_with,
    target,
)
from mcore_gradfix.patching.autograd import with_backward
from mcore_gradfix.patching.trial import Blank, trial_of

from ._engine import (
    BACKWARD,
    ENGINE_MODULE,
    FUSED,
    FUSED_MODULE,
    NEWEST,
    UNFUSED,
    UNFUSED_MODULE,
    UPSTREAM,
    factor_on_the_loss,
)


@trial_of(ENGINE_MODULE, BACKWARD)
def _not_needed(backward: Any) -> str | None:
    scale = {"cur_scale": 8.0, "use_grad_scaling": True}
    optimizer = object.__new__(target(UNFUSED_MODULE, UNFUSED))
    vars(optimizer).update(scale, loss_scale_config=Blank(**scale), custom_loss_scaler=False)
    factor = factor_on_the_loss(
        backward,
        optimizer=optimizer,
        fp16_enabled=lambda: True,
        gradient_accumulation_steps=lambda: 1,
    )
    if factor not in (1, 8):
        raise Unsupported(f"{BACKWARD} scales an fp16 loss in a way that we do not know")
    return "this release applies the loss scale without ZeRO too" if factor == 8 else None


def _backward(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    wrappers = target(FUSED_MODULE, FUSED), target(UNFUSED_MODULE, UNFUSED)
    scale = engine.optimizer.loss_scale if isinstance(engine.optimizer, wrappers) else None
    if scale in (None, 1):
        return wrapped(engine, *args, **kwargs)
    what = "given the loss scale that the optimizer takes off"
    context.changed_in(engine, what, engine.module.parameters())
    # Only the gradient, since the engine logs and returns the value.
    loss = arguments(wrapped, engine, *args, **kwargs)["loss"]
    scaled = with_backward(loss, lambda value: value.clone(), lambda grad: grad * scale)
    return call_with(wrapped, {"loss": scaled}, engine, *args, **kwargs)


PATCH = Patch(
    name="zero0_loss_scale",
    fault="Gradients are divided by a loss scale that the loss never got",
    trigger="ZeRO-0 in fp16. Unless the optimizer is FusedAdam, also ZeRO-0 in bf16 up to 0.18.5, "
    "and ZeRO-1 in bf16 with an fp32 sum up to 0.18.4",
    symptom=Symptom(("factor",), needs=("ZeRO-0|ZeRO-1",)),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(f"{UPSTREAM}/issues/7837",),
    package="deepspeed",
    affected=Releases("0.18.3", NEWEST),
    not_needed=_not_needed,
    hooks=(Hook(ENGINE_MODULE, BACKWARD, _backward, takes=("loss",)),),
)
