"""Add the last micro-batch to the bf16 optimizer's fp32 sum before that sum is reduced, not after.

Otherwise each rank updates its partition with its own last micro-batch in place of the mean.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    overridden,
    target,
)
from mcore_gradfix.patching.trial import Inert, Trial, trial_of

from ._engine import BACKWARD, BF16, BF16_MODULE, ENGINE, ENGINE_MODULE, UPSTREAM, engine_in

_EPILOGUE = f"{ENGINE}._backward_epilogue"


@trial_of(ENGINE_MODULE, BACKWARD)
def _not_needed(backward: Any) -> str | None:
    import torch

    order = []
    with Trial(BACKWARD, see_memory_usage=Inert(), compiled_autograd=Inert()) as trial:
        optimizer = object.__new__(target(BF16_MODULE, BF16))
        vars(optimizer).update(
            dict.fromkeys(("clear_lp_grads", "exit_backward"), Inert()),
            scale_if_loss=lambda loss: loss,
            update_hp_grads=lambda **_: order.append("add"),
        )
        engine = engine_in(
            trial,
            optimizer=optimizer,
            bfloat16_enabled=lambda: True,
            allreduce_gradients=lambda: order.append("reduce"),
        )
        trial.copy(backward)(engine, torch.ones((), requires_grad=True) * 1)
    if sorted(order) != ["add", "reduce"]:
        raise Unsupported(f"{BACKWARD} hands bf16 gradients over in a way that we do not know")
    return "this release adds the last micro-batch first" if order[0] == "add" else None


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
    trigger="ZeRO-0 or ZeRO-1 in bf16 with grad_accum_dtype fp32",
    symptom=Symptom(("replicas", "direction"), needs=("ZeRO-0|ZeRO-1",)),
    upstream=(f"{UPSTREAM}/pull/7985",),
    package="deepspeed",
    affected=Releases("0.18.3", "0.18.9"),
    not_needed=_not_needed,
    hooks=(Hook(ENGINE_MODULE, _EPILOGUE, _epilogue),),
)
