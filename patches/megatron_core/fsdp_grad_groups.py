"""Megatron-FSDP reduces two kinds of group wrongly, with or without `average_in_collective`.

A shard group of one rank, as experts have when EP spans all ranks, gets an unsharded gradient
buffer but is still reduced after every micro-batch. What has accumulated is then scaled again,
and in 0.16 added to itself. Marking the buffer as sharded gives it the path of any other size.

0.16 has no expert mesh under hybrid sharding, and mixes different experts. That is refused.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    live_instances,
    mentions,
    target,
)

from ._experts import is_split_unlike_dense_layers
from ._fsdp import CLASS, INIT_BUFFERS, MODULE, has_expert_mesh, reducer

_REDUCED_EVERY_BACKWARD = ("optim_grads", "optim_grads_params")


def _probe() -> None:
    if not mentions(reducer(), "is_data_distributed", "gradient_scaling_factor"):
        raise Unsupported("Megatron-FSDP is not known to reduce a buffer by whether it is sharded")


def _not_needed() -> str | None:
    if hasattr(target(MODULE, CLASS), "_reduces_grad_every_backward"):
        return "this release reduces an unsharded buffer only once"
    return None


def _on_init_buffers(context: Context, wrapped: Any, fsdp: Any, *args: Any, **kwargs: Any) -> Any:
    if problem := _mixes_experts(fsdp):
        raise ValueError(f"Megatron-FSDP would compute wrong gradients: {problem}")
    result = wrapped(fsdp, *args, **kwargs)
    _shard_one_rank_buffers(context, fsdp)
    return result


def _mixes_experts(fsdp: Any) -> str | None:
    config = getattr(fsdp.module, "config", None)
    if not getattr(config, "num_moe_experts", None) or has_expert_mesh(fsdp):
        return None
    if not fsdp.dist_index.use_hybrid_fsdp or not is_split_unlike_dense_layers(config):
        return None
    return (
        "with hybrid sharding this release reduces experts as if they were dense; set "
        "num_distributed_optimizer_instances=1, or use megatron-core 0.18.2 or later"
    )


def _shard_one_rank_buffers(context: Context, fsdp: Any) -> None:
    strategy = fsdp.ddp_config.data_parallel_sharding_strategy
    if strategy not in _REDUCED_EVERY_BACKWARD:
        return
    pipeline = fsdp.grad_reduce_pipeline
    # Where that is not known, marking the buffer does no harm.
    may_add_to_itself = not mentions(reducer(), "grad_accum_closure")
    for number, group in enumerate(fsdp.param_and_grad_buffer.parameter_groups):
        buffer = pipeline.get_fsdp_buffer(number)
        if buffer is None or buffer.is_data_distributed or buffer.data_parallel_group.size() > 1:
            continue
        if may_add_to_itself or buffer.gradient_scaling_factor not in (None, 1):
            buffer.is_data_distributed = True
            what = "on a one-rank shard group reduced once for each micro-batch (was repeated)"
            context.changed(what, len(group.params))


def _catch_up(context: Context) -> None:
    for fsdp in live_instances(target(MODULE, CLASS)):
        _shard_one_rank_buffers(context, fsdp)
        if problem := _mixes_experts(fsdp):
            context.stop(f"Megatron-FSDP computes wrong gradients: {problem}")


PATCH = Patch(
    name="fsdp_grad_groups",
    fault="Megatron-FSDP scales gradients wrongly on a one-rank shard group, and mixes experts "
    "under hybrid sharding",
    trigger="Megatron-FSDP where EP spans all ranks, or hybrid sharding with EP",
    symptom=Symptom(("factor", "direction"), needs=("FSDP",), tensors=("*.experts.*",)),
    harm={Harm.FACTOR_ON_SOME: "", Harm.WRONG_GRADIENTS: "where it refuses the job"},
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.1", "0.19.2"),
    probe=_probe,
    not_needed=_not_needed,
    hooks=(Hook(MODULE, INIT_BUFFERS, _on_init_buffers),),
    catch_up=_catch_up,
)
