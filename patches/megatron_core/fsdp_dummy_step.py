"""Make the step with which `fully_shard` allocates the optimizer's state leave no trace.

It is taken on zero gradients, but Adam counts it, so the first real update is 0.74 times its size
with the usual betas. Weight decay shrinks the weights once too. Megatron-LM's own training loop
builds its optimizer another way, and is not hit.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments

_PACKAGE = "megatron.core.distributed.fsdp.src.megatron_fsdp"
_RATES = ("lr", "weight_decay")


def _shard(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = arguments(wrapped, *args, **kwargs)["optimizer"]
    if optimizer.state:  # its counts are those of real steps
        return wrapped(*args, **kwargs)
    rates = [{key: each[key] for key in _RATES if key in each} for each in optimizer.param_groups]
    for group, own in zip(optimizer.param_groups, rates, strict=True):
        group.update({key: 0 * value for key, value in own.items()})
    try:
        result = wrapped(*args, **kwargs)
    finally:
        for group, own in zip(optimizer.param_groups, rates, strict=True):
            group.update(own)
    # torch counts for each parameter, and the fused optimizers for each group.
    for counter in (*optimizer.state.values(), *optimizer.param_groups):
        if counter.get("step"):
            counter["step"] = 0 * counter["step"]
            context.note("the optimizer takes no step before the first real one", log=True)
    return result


PATCH = Patch(
    name="fsdp_dummy_step",
    fault="Adam counts a step that was never taken, so its first updates have the wrong size",
    trigger="Megatron-FSDP's `fully_shard` or `fully_shard_optimizer`",
    harm=Harm.FEW_UPDATES_OFF,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/5974",),
    package="megatron-core",
    affected=Releases("0.17.0", "0.19.2"),
    idempotent=True,
    hooks=tuple(
        Hook(module, "fully_shard_optimizer", _shard, takes=("optimizer",))
        for module in (f"{_PACKAGE}.fully_shard", _PACKAGE)
    ),
)
