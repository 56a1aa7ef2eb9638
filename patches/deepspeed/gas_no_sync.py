"""Divide the loss by the accumulation steps even when `backward` leaves the reduction for later.

These releases skip the division along with the reduction: under `no_sync`, which accelerate enters
below ZeRO-2, and in every micro-batch of the pipeline engine.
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
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import BACKWARD, ENGINE_MODULE, STEPS_IN_TRIAL, factor_on_the_loss


@trial_of(ENGINE_MODULE, BACKWARD)
def _examine(backward: Any) -> Examination:
    reduced = factor_on_the_loss(backward)
    deferred = factor_on_the_loss(backward, enable_backward_allreduce=False)
    if deferred == reduced:
        return fixed("this release scales the loss alike with and without the reduction")
    if (reduced, deferred) == (1 / STEPS_IN_TRIAL, 1):
        return faulty("the loss is divided only if its gradients are reduced at once")
    return unknown(f"{BACKWARD} scales the loss in a way that we do not know")


def _backward(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    steps = engine.gradient_accumulation_steps()
    if steps == 1 or (engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt):
        return wrapped(engine, *args, **kwargs)
    given = arguments(wrapped, engine, *args, **kwargs)
    asked = given.get("scale_wrt_gas", True)
    if not (asked if engine.scale_wrt_gas is None else engine.scale_wrt_gas):
        return wrapped(engine, *args, **kwargs)
    what = f"divided by the accumulation steps in unreduced micro-batches too (removed x{steps})"
    context.changed_in(engine, what, engine.module.parameters())
    return call_with(wrapped, {"loss": given["loss"].float() / steps}, engine, *args, **kwargs)


PATCH = Patch(
    name="gas_no_sync",
    fault="Micro-batches that are not reduced at once are not divided by the accumulation steps",
    trigger="Accumulation with the pipeline engine, no_sync, or accelerate's own loop below ZeRO-2",
    symptom=Symptom(("factor", "direction"), needs=("accumulating", "ZeRO-0|ZeRO-1")),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.16.0", "0.18.2"),
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, BACKWARD, _backward, takes=("loss", "scale_wrt_gas")),),
)
