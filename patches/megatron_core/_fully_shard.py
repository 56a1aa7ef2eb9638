"""Megatron-FSDP's `fully_shard`, with which a script shards a model and its own optimizer."""

from typing import Any

from mcore_gradfix.patching import live_instances, target

_PACKAGE = "megatron.core.distributed.fsdp.src.megatron_fsdp"
MODULES = f"{_PACKAGE}.fully_shard", _PACKAGE


def sharded_optimizers() -> list[Any]:
    """Each has been given a `step` of its own."""
    return [
        optimizer
        for optimizer in live_instances(target("torch.optim", "Optimizer"))
        if getattr(optimizer.step, "__name__", "") == "megatron_fsdp_optimizer_step"
    ]
