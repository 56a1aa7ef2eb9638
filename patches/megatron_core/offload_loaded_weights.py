"""Give the offloading optimizer the weights that were loaded after it was built.

It refreshes only the fp32 copies that it made itself. The other master weights and host copies keep
the random start, which the first step then writes over the loaded model.
"""

from types import SimpleNamespace
from typing import Any

from mcore_gradfix.frameworks.megatron.optimizers import OPTIMIZER_MODULE
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, overridden

from ._offload import offloading_optimizer_of


def _reload(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    hybrid = offloading_optimizer_of(optimizer)
    is_fsdp = getattr(getattr(optimizer, "ddp_config", None), "use_megatron_fsdp", False)
    if hybrid is None or is_fsdp:
        return wrapped(optimizer, *args, **kwargs)
    # Megatron refreshes its master weights for any other optimizer.
    with overridden(optimizer, "optimizer", SimpleNamespace(param_groups=hybrid.param_groups)):
        result = wrapped(optimizer, *args, **kwargs)
    for weight, copy in hybrid.param_to_inner_param.items():
        if copy is not weight:
            copy.data.copy_(weight.data)
    missed = len(hybrid.param_to_inner_param) - len(hybrid.param_to_fp32_param)
    context.changed("given to the offloading optimizer as loaded", missed)
    return result


PATCH = Patch(
    name="offload_loaded_weights",
    fault="The first step puts the random start back in the place of the loaded weights",
    trigger="optimizer_cpu_offload, and weights that are loaded from Megatron's format without the "
    "optimizer's state. With use_precision_aware_optimizer, only weights in fp32 are hit",
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/pull/5071",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    idempotent=True,
    hooks=(
        Hook(
            OPTIMIZER_MODULE,
            "MixedPrecisionOptimizer.reload_model_params",
            _reload,
            takes=("self",),
        ),
    ),
)
