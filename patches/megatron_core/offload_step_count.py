"""Have the offloading optimizer count its steps on from the checkpoint's.

Adam corrects its moments by that count. For the weights on the host, loading puts the count of a
dummy step, 1, in the place of the saved one. For those that stay on the GPU, the saved count is
copied over their own before each step, so it never advances.

A job that was resumed without the patch has saved a wrong count. That stays.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases

from ._offload import offloading_optimizer_of

_MODULE = "megatron.core.optimizer.distrib_optimizer"
_HYBRID = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"


def _load(context: Context, wrapped: Any, optimizer: Any, state_dict: Any) -> Any:
    result = wrapped(optimizer, state_dict)
    hybrid = offloading_optimizer_of(optimizer)
    counts = [group["step"] for group in hybrid.param_groups if "step" in group] if hybrid else []
    on_the_host = (
        (s for each in hybrid.cpu_optimizers for s in each.state.values()) if counts else ()
    )
    for state in (each for each in on_the_host if "step" in each):
        state["step"].fill_(max(counts))
        context.note("Adam counts its steps on from the checkpoint's", log=True)
    return result


def _hand_settings_on(context: Context, wrapped: Any, hybrid: Any) -> None:
    own = [group.get("step") for group in getattr(hybrid.gpu_optimizer, "param_groups", ())]
    wrapped(hybrid)
    for count, group in zip(own, getattr(hybrid.gpu_optimizer, "param_groups", ()), strict=True):
        if isinstance(count, int) and group["step"] < count:
            group["step"] = count
            context.note("Adam counts its steps on from the checkpoint's", log=True)


PATCH = Patch(
    name="offload_step_count",
    fault="After a resume, Adam's count of steps starts again or stands still",
    trigger="Resuming a job with optimizer_cpu_offload",
    harm=Harm.FEW_UPDATES_OFF,
    upstream=("https://github.com/NovaSky-AI/SkyRL/pull/1403",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    idempotent=True,
    hooks=(
        Hook(_MODULE, "DistributedOptimizer.load_state_dict", _load, takes=("state_dict",)),
        Hook(
            _HYBRID,
            "HybridDeviceOptimizer._sync_hdo_param_groups_to_sub_optimizers",
            _hand_settings_on,
            takes=("self",),
        ),
    ),
)
