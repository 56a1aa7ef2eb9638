"""Have the offloading optimizer skip a parameter that has no gradient in this step.

It updates a copy, on the host or in fp32, which keeps the last gradient that it was given and
applies that again. Under Megatron's DDP every parameter has a gradient, so only a loop of your own
is hit.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases

_MODULE = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"


def _hand_over(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(optimizer, *args, **kwargs)
    for parameter, copy in optimizer.param_to_inner_param.items():
        if getattr(parameter, "decoupled_grad", parameter.grad) is not None:
            if copy.grad is None:  # upstream attaches a host buffer only as it makes it
                copy.grad = optimizer.cpu_copy_map_grad.get(copy)
        elif copy is not parameter and copy.grad is not None:
            copy.grad = None
            context.note("a parameter without a gradient is not updated", log=True)
    return result


PATCH = Patch(
    name="offload_stale_grad",
    fault="A parameter that has no gradient is updated with its last one again",
    trigger="`HybridDeviceOptimizer` without Megatron's DDP, and a parameter that a step skips",
    harm=Harm.MICRO_BATCHES,
    upstream=tuple(f"https://github.com/NVIDIA/Megatron-LM/issues/{n}" for n in (6871, 7551)),
    package="megatron-core",
    affected=Releases("0.16.0", "0.19.2"),
    idempotent=True,
    hooks=(
        Hook(
            _MODULE, "HybridDeviceOptimizer._set_sub_optimizer_grads", _hand_over, takes=("self",)
        ),
    ),
)
