"""Without ZeRO, multiply the loss's gradient by the loss scale that the optimizer divides by.

The engine no longer calls the `backward` of its fp16 wrappers, which did that. Up to 0.18.5 the
unfused wrapper has a loss scale in bf16 too.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    defined,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.autograd import with_backward
from mcore_gradfix.patching.trial import Blank, trial_of

from ._engine import (
    BACKWARD,
    ENGINE_MODULE,
    FUSED,
    FUSED_MODULE,
    NEWEST,
    ON_OUTPUT,
    UNFUSED,
    UNFUSED_MODULE,
    UPSTREAM,
    factor_at_an_output,
    factor_on_the_loss,
)
from ._trials import update_without_zero


@trial_of(ENGINE_MODULE, BACKWARD)
def _examine(backward: Any) -> Examination:
    """Tried with a loss scale of 8, on both wrappers."""
    wrappers = (UNFUSED_MODULE, UNFUSED), (FUSED_MODULE, FUSED)
    given = {_scale_given(backward, target(*each)) for each in wrappers}
    if given == {8}:
        return fixed("this release applies the loss scale without ZeRO too")
    if given == {1} and all(update_without_zero(*each, scale=8.0) == 3 / 8 for each in wrappers):
        return faulty("the optimizer takes off a loss scale that no gradient was given")
    return unknown(f"{BACKWARD} scales an fp16 loss in a way that we do not know")


def _scale_given(backward: Any, wrapper: type) -> float:
    """To a gradient, at the loss or at an output of the model."""
    scale = {"cur_scale": 8.0, "use_grad_scaling": True}
    optimizer: Any = object.__new__(wrapper)
    vars(optimizer).update(scale, loss_scale_config=Blank(**scale), custom_loss_scaler=False)
    job = {
        "optimizer": optimizer,
        "fp16_enabled": lambda: True,
        "gradient_accumulation_steps": lambda: 1,
    }
    factor = factor_on_the_loss(backward, **job)
    if target(ENGINE_MODULE, ON_OUTPUT):
        factor *= factor_at_an_output(defined(ENGINE_MODULE, ON_OUTPUT), **job)
    return factor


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
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, BACKWARD, _backward, takes=("loss",)),),
)
