"""Prepare the optimizer in `engine.backward`, not when a gradient reaches an output of the engine.

That may be never, as when the job calls `engine.module`, or after other gradients have arrived. The
bf16 optimizer then adds earlier micro-batches again, and ZeRO misses the accumulation boundary.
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
    faulty,
    fixed,
    overridden,
    target,
)
from mcore_gradfix.patching.trial import Inert, trial_of

from ._engine import (
    BACKWARD,
    BF16,
    BF16_MODULE,
    ENGINE_MODULE,
    NEWEST,
    calls_on_the_bf16_optimizer,
)


@trial_of(ENGINE_MODULE, BACKWARD)
def _examine(backward: Any) -> Examination:
    if "clear" in calls_on_the_bf16_optimizer(backward):
        return fixed("this release prepares the optimizer for any loss")
    return faulty(f"{BACKWARD} leaves the optimizer unprepared")


def _pass_the_boundary_on(context: Context, engine: Any) -> None:
    optimizer, is_boundary = engine.optimizer, engine.is_gradient_accumulation_boundary()
    if hasattr(optimizer, "set_gradient_accumulation_boundary"):
        optimizer.set_gradient_accumulation_boundary(is_boundary)
    else:
        optimizer.is_gradient_accumulation_boundary = is_boundary
    if engine.zero_optimization_stage() == 1 and vars(optimizer).get("overlap_comm"):
        what = "reduced at the accumulation boundary, whatever the loss came from"
        context.changed_in(engine, what, engine.module.parameters())


def _backward(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = engine.optimizer
    if engine.zero_optimization():
        _pass_the_boundary_on(context, engine)
    if not isinstance(optimizer, target(BF16_MODULE, BF16)):
        return wrapped(engine, *args, **kwargs)
    context.changed_in(engine, "cleared once before each backward pass", engine.module.parameters())
    optimizer.backward_prologue()
    with overridden(optimizer, "backward_prologue", Inert()):
        return wrapped(engine, *args, **kwargs)


PATCH = Patch(
    name="backward_prologue",
    fault="Earlier micro-batches count again, or are never reduced",
    trigger="A loss that does not come from the engine's output, or a second backward pass through "
    "it, with the bf16 optimizer or ZeRO-1 with overlap_comm",
    symptom=Symptom(("direction",), needs=("ZeRO-0|ZeRO-1",)),
    harm=Harm.MICRO_BATCHES,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.18.3", NEWEST),
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, BACKWARD, _backward),),
)
