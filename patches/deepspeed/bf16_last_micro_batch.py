"""Add the last micro-batch to the bf16 optimizer's fp32 sum before that sum is reduced, not after.

Otherwise each rank updates its partition with its own last micro-batch in place of the mean.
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
    ENGINE,
    ENGINE_MODULE,
    UPSTREAM,
    calls_on_the_bf16_optimizer,
)

_EPILOGUE = f"{ENGINE}._backward_epilogue"


@trial_of(ENGINE_MODULE, BACKWARD)
def _examine(backward: Any) -> Examination:
    calls = calls_on_the_bf16_optimizer(backward)
    if calls.index("add") < calls.index("reduce"):
        return fixed("this release adds the last micro-batch before it reduces")
    return faulty("the last micro-batch is added after the reduction")


def _epilogue(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = engine.optimizer
    is_late = isinstance(optimizer, target(BF16_MODULE, BF16)) and engine.enable_backward_allreduce
    if not is_late or optimizer.immediate_grad_update:
        return wrapped(engine, *args, **kwargs)
    context.changed_in(engine, "reduced with the last micro-batch", engine.module.parameters())
    optimizer.backward_epilogue()
    with overridden(optimizer, "backward_epilogue", Inert()):
        return wrapped(engine, *args, **kwargs)


PATCH = Patch(
    name="bf16_last_micro_batch",
    fault="The last micro-batch is never reduced across ranks",
    trigger="ZeRO-1 in bf16 with grad_accum_dtype fp32",
    symptom=Symptom(("replicas", "direction"), needs=("ZeRO-1",)),
    harm=Harm.MICRO_BATCHES,
    upstream=(f"{UPSTREAM}/pull/7985",),
    package="deepspeed",
    affected=Releases("0.18.5", "0.18.9"),
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, _EPILOGUE, _epilogue),),
)
