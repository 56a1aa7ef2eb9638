"""Without ZeRO, clip an fp16 or bf16 MoE model by a norm that has its experts' gradients in it.

The unfused wrapper leaves the experts out. FusedAdam's takes the norm of their weights instead.
"""

import math
from typing import Any

from mcore_gradfix.frameworks.deepspeed import expert_group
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
    overridden,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import FUSED, FUSED_MODULE, NEWEST, OLDEST, UNFUSED, UNFUSED_MODULE, UPSTREAM
from ._norm import clipping_factor, true_norm
from ._trials import update_without_zero

_WHAT = "of experts counted in the clipping norm by their gradients"


@trial_of(UNFUSED_MODULE, f"{UNFUSED}.step")
def _examine(_: Any) -> Examination:
    for module, wrapper in ((UNFUSED_MODULE, UNFUSED), (FUSED_MODULE, FUSED)):
        grad = update_without_zero(module, wrapper, clip_grad=1.0)
        if grad is None:
            return unknown(f"{wrapper} makes no update")
        if not math.isclose(grad, 3 / 5, rel_tol=1e-3):
            return faulty(f"{wrapper} clips by another norm than that of all the gradients")
    return fixed("this release counts the experts' gradients")


def _unscale_and_clip(
    context: Context, wrapped: Any, optimizer: Any, total_norm: Any, apply_scale: bool = True
) -> Any:
    parameters = [each for group in optimizer.fp16_groups for each in group]
    experts = [each for each in parameters if "allreduce" in each.__dict__ and expert_group(each)]
    if not experts or optimizer.clip_grad <= 0:
        return wrapped(optimizer, total_norm, apply_scale)
    context.changed_in(optimizer, _WHAT, experts)
    optimizer._global_grad_norm = norm = true_norm(parameters, optimizer.mpu)
    if not apply_scale:  # for a kernel that takes the factor as a number
        return wrapped(optimizer, float(norm), apply_scale)
    # Upstream would compare the norm on the host, so it is asked for the loss scale alone.
    with overridden(optimizer, "clip_grad", 0.0):
        scale = wrapped(optimizer, total_norm, False)
    factor = clipping_factor(norm / scale, optimizer.clip_grad) / scale
    for master in (each for group in optimizer.fp32_groups for each in group):
        if master.grad is not None:
            master.grad.data.mul_(factor)
    return 1 / factor


def _norm_with_experts(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, *args, **kwargs)["expert_tensors"]
    if not any(each.requires_grad for tensors in given.values() for each in tensors):
        return wrapped(*args, **kwargs)
    context.note(
        "FusedAdam's clipping norm has the experts' gradients, not their weights", log=True
    )
    grads = {name: [each.grad for each in weights] for name, weights in given.items()}
    return call_with(wrapped, {"expert_tensors": grads}, *args, **kwargs)


PATCH = Patch(
    name="moe_half_norm",
    fault="The clipping norm leaves the experts' gradients out",
    trigger="ZeRO-0 with DeepSpeed's MoE layers and clipping, in fp16, or from 0.17.6 in bf16",
    symptom=Symptom(("norm",), needs=("ZeRO-0",)),
    harm=Harm.WRONG_NORM,
    upstream=(f"{UPSTREAM}/pull/8613",),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    examine=_examine,
    idempotent=True,
    hooks=(
        Hook(
            UNFUSED_MODULE,
            f"{UNFUSED}.unscale_and_clip_grads",
            _unscale_and_clip,
            takes=("total_norm", "apply_scale"),
        ),
        Hook(
            FUSED_MODULE, "get_norm_with_moe_layers", _norm_with_experts, takes=("expert_tensors",)
        ),
    ),
)
