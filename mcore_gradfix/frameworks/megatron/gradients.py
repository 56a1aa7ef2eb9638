"""Where Megatron's data-parallel wrappers leave the reduced gradients."""

from collections.abc import Iterator
from typing import Any

from ...patching.framework import GradientPart
from ..pytorch import local


def reduced_gradients(model: Any) -> Iterator[GradientPart]:
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    if not hasattr(model, "bucket_groups"):  # one of the FSDP wrappers
        yield from filter(None, map(_fsdp_shard, trained))
        return
    scattered = dict(scattered_ranges(model))
    for parameter in trained:
        kept = scattered.get(id(parameter), range(parameter.numel()))
        values = parameter.main_grad.view(-1)[kept.start : kept.stop]
        yield GradientPart(parameter, kept.start, values)


def _fsdp_shard(parameter: Any) -> GradientPart | None:
    """There the model's parameter is itself this rank's shard."""
    gradient = getattr(parameter, "decoupled_grad", None)  # the precision-aware optimizer's
    gradient = parameter.grad if gradient is None else gradient
    return None if gradient is None else GradientPart(parameter, 0, local(gradient).reshape(-1))


def scattered_ranges(ddp: Any) -> Iterator[tuple[int, range]]:
    """By parameter id. After a reduce-scatter, the rest of a bucket holds stale values."""
    scatters = {
        id(bucket): (
            group.num_optimizer_shards is not None
            if hasattr(group, "num_optimizer_shards")
            else group.ddp_config.use_distributed_optimizer
        )
        for group in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
        for bucket in group.buckets
    }
    for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers):
        ranks, rank = buffer.data_parallel_group.size(), buffer.data_parallel_group.rank()
        shares = {
            number: (bucket.offset, bucket.grad_data.numel() // ranks)
            for number, bucket in enumerate(buffer.buckets)
            if ranks > 1 and scatters[id(bucket)]
        }
        for parameter, (start, end, number) in buffer.param_index_map.items() if shares else ():
            if number in shares:
                offset, share = shares[number]
                first = offset + rank * share
                kept = range(max(first, start) - start, min(first + share, end) - start)
                yield id(parameter), kept or range(0)
