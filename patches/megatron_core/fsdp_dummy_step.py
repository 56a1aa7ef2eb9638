"""Make the step with which `fully_shard` allocates the optimizer's state leave no trace.

It is taken on zero gradients, but Adam counts it, so the first real update is 0.74 times its size
with the usual betas. Weight decay shrinks the weights once too. Megatron-LM's own training loop
builds its optimizer another way, and is not hit.
"""

from typing import Any

from mcore_gradfix.frameworks.pytorch import local
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments

from ._fully_shard import MODULES, sharded_optimizers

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


def _catch_up(context: Context) -> None:
    """A real step leaves moments that are not zero. What weight decay took cannot be put back."""
    for optimizer in sharded_optimizers():
        states = optimizer.state.values()
        is_counted = any(each.get("step") for each in (*states, *optimizer.param_groups))
        moments = [each["exp_avg_sq"] for each in states if "exp_avg_sq" in each]
        if is_counted and moments and not any(local(each).any() for each in moments):
            context.too_late("the optimizer has taken a step on zero gradients", "`fully_shard`")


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
        Hook(module, "fully_shard_optimizer", _shard, takes=("optimizer",)) for module in MODULES
    ),
    catch_up=_catch_up,
)
