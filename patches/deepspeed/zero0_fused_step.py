"""Without ZeRO, have FusedAdam's fp16 wrapper go on to its update when nothing has overflowed.

It returns after the test for an overflow whatever that finds, so the weights never change.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    fixed,
    overridden,
)
from mcore_gradfix.patching.trial import Blank, trial_of

from ._engine import FUSED, FUSED_MODULE, UPSTREAM
from ._trials import update_without_zero


@trial_of(FUSED_MODULE, f"{FUSED}.step")
def _examine(_: Any) -> Examination:
    if update_without_zero(FUSED_MODULE, FUSED, use_grad_scaling=True) is None:
        return faulty("a step with no overflow makes no update")
    return fixed("this release updates the weights under a loss scale")


def _step(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    overflow = wrapped(optimizer, *args, **kwargs)
    if overflow or optimizer.fused_adam_legacy or not vars(optimizer).get("use_grad_scaling"):
        return overflow
    # An update takes the gradients away.
    left = [each for group in optimizer.fp16_groups for each in group if each.grad is not None]
    if not left:
        return overflow
    context.changed_in(optimizer, "updated, where the step had returned early", left)
    with (
        overridden(optimizer, "use_grad_scaling", False),
        overridden(optimizer, "overflow_checker", Blank(has_overflow=lambda _: False)),
    ):
        return wrapped(optimizer, *args, **kwargs)


PATCH = Patch(
    name="zero0_fused_step",
    fault="The weights are never updated",
    trigger="ZeRO-0 in fp16 with FusedAdam, which a config's Adam or AdamW is",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(f"{UPSTREAM}/pull/7645",),
    package="deepspeed",
    affected=Releases("0.17.6", "0.18.1"),
    examine=_examine,
    hooks=(Hook(FUSED_MODULE, f"{FUSED}.step", _step, takes=("closure",)),),
)
