"""Take the gradient norm over all ranks when hybrid Megatron-FSDP shards its optimizer over all.

Each rank then has another part of the gradient, but the norm is summed inside one instance, as if
the others were replicas. From 0.21 it is summed over DP, and not over TP. So each group of ranks
clips by another norm, and all are too small.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

from ._fsdp import hybrid_fsdp_in

_MODULE = "megatron.core.optimizer.distrib_optimizer"


def _group(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    group = wrapped(optimizer, *args, **kwargs)
    if getattr(optimizer.ddp_config, "outer_dp_sharding_strategy", "no_shard") == "no_shard":
        return group
    model = optimizer.model_chunks[0]
    if group is None or (fsdp := hybrid_fsdp_in(model)) is None:
        return group
    import torch.distributed as dist

    ranks = fsdp.dist_index.device_mesh.size() * model.config.pipeline_model_parallel_size
    if group.size() == ranks:
        return group
    if ranks != dist.get_world_size():
        context.stop(
            "the gradient norm leaves shards out, and this model has only some of the job's ranks. "
            "Set outer_dp_sharding_strategy to no_shard"
        )
        return group
    context.note(f"took the gradient norm over all {ranks} ranks (was {group.size()})", log=True)
    return dist.group.WORLD


PATCH = Patch(
    name="hybrid_fsdp_norm",
    fault="The gradient norm leaves out the shards of other instances, or of other TP ranks",
    trigger="Megatron-FSDP with outer_dp_sharding_strategy optim. From 0.21, only with TP or PP",
    symptom=Symptom(("norm",), needs=("FSDP",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    idempotent=True,
    hooks=(
        Hook(
            _MODULE, "DistributedOptimizer.get_grad_stats_parallel_group", _group, takes=("self",)
        ),
    ),
)
