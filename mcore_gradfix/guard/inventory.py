"""This rank's trainable parameters, and what the model says about each."""

from dataclasses import dataclass
from typing import Any

from ..frameworks.megatron.gradients import scattered_ranges
from ..frameworks.megatron.models import unwrapped
from ..frameworks.megatron.sharding import placed_parameters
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
        scattered = dict(scattered_ranges(chunk))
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
