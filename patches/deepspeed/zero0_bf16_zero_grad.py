"""Without ZeRO, clear bf16 gradients after a step.

The engine leaves that to the bf16 optimizer, which such a job no longer gets. Each step then
applies the sum of all the gradients so far.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom, target

from ._engine import ENGINE_MODULE, UNFUSED, UNFUSED_MODULE, UPDATE, UPSTREAM


def _update(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(engine, *args, **kwargs)
    optimizer = engine.optimizer
    if isinstance(optimizer, target(UNFUSED_MODULE, UNFUSED)):
        left = [each for group in optimizer.fp16_groups for each in group if each.grad is not None]
        if left:
            context.changed_in(engine, "cleared after each step", left)
            optimizer.zero_grad()
    return result


PATCH = Patch(
    name="zero0_bf16_zero_grad",
    fault="Gradients are never cleared, so each step applies all the earlier ones again",
    trigger="ZeRO-0 in bf16, unless the optimizer is FusedAdam",
    symptom=Symptom(("direction",), needs=("ZeRO-0",)),
    harm=Harm.MICRO_BATCHES,
    upstream=(f"{UPSTREAM}/pull/7839",),
    package="deepspeed",
    affected=Releases("0.17.6", "0.18.5"),
    idempotent=True,
    hooks=(Hook(ENGINE_MODULE, UPDATE, _update, takes=("lr_kwargs",)),),
)
