"""This rank's trainable parameters, and what the model says about each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..patching.models import unwrapped
from ..patching.sharding import placed_parameters
from .causes import Cause, Note
from .grid import Grid

Key = tuple[int | None, str]


@dataclass(slots=True, eq=False)
class Entry:
    key: Key
    """The pipeline stage, if there are several, and the name."""
    parameter: Any
    gradient: Any
    size: int
    kept: range
    """The elements whose gradient this rank has after the DP reduction."""
    is_scattered: bool
    """Whether the DP ranks keep different elements, as under the distributed optimizer."""
    is_shard: bool | None
    """By the kind of its layer."""
    is_table: bool
    """An embedding, most of whose rows may have no gradient."""
    is_tied: bool
    in_experts: bool
    in_expert_group: bool

    def note(self, cause: Cause, detail: str = "", measure: float = 0.0) -> Note:
        return Note(cause.name, self.key[1], self.key[0], detail, measure)


def trainable(model: list[Any], grid: Grid) -> list[Entry]:
    entries: dict[int, Entry] = {}
    stages, first_stage = grid.pp.size(), grid.pp.rank()
    for number, chunk in enumerate(model):
        stage = number * stages + first_stage if stages * len(model) > 1 else None
        scattered = dict(_scattered_ranges(chunk))
        for name, parameter, layer, is_shard, in_experts in placed_parameters(unwrapped(chunk)):
            if id(parameter) in entries or not parameter.requires_grad:
                continue
            tags, size = vars(parameter), parameter.numel()
            gradient, kept = tags.get("main_grad"), scattered.get(id(parameter))
            is_tied = tags.get("shared_embedding", False)
            if in_experts and grid.expert_tp and parameter.dim() > 1 and "lora" not in name:
                is_shard = True
            entries[id(parameter)] = Entry(
                (stage, name),
                parameter,
                parameter.grad if gradient is None else gradient,
                size,
                range(size) if kept is None else kept,
                kept is not None,
                is_shard,
                is_tied or "Embedding" in type(layer).__name__,
                is_tied,
                in_experts,
                not tags.get("allreduce", True),
            )
    return list(entries.values())


def _scattered_ranges(ddp: Any) -> Iterator[tuple[int, range]]:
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
