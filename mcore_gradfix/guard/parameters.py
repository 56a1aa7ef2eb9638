"""This rank's trainable parameters, and what the model says about each."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.megatron.gradients import scattered_ranges
from ..frameworks.megatron.models import unwrapped
from ..frameworks.megatron.sharding import placed_parameters
from .diagnoses import Diagnosis, Observation
from .process_groups import ProcessGroups

ParamKey = tuple[int | None, str]


@dataclass(slots=True, eq=False)
class ParamInfo:
    key: ParamKey
    """The pipeline stage, if there are several, and the name."""
    parameter: Any
    gradient: Any
    size: int
    owned: range
    """The elements whose gradient this rank has after the DP reduction."""
    is_scattered: bool
    """Whether the DP ranks keep different elements, as under the distributed optimizer."""
    is_shard: bool | None
    """By the kind of its layer."""
    is_embedding: bool
    """An embedding, most of whose rows may have no gradient."""
    is_tied: bool
    in_experts: bool
    in_expert_group: bool

    @property
    def name(self) -> str:
        return self.key[1]

    def observe(self, diagnosis: Diagnosis, detail: str = "", measure: float = 0.0) -> Observation:
        return Observation(diagnosis.name, self.name, self.key[0], detail, measure)


def trainable_params(model: list[Any], groups: ProcessGroups) -> list[ParamInfo]:
    params: dict[int, ParamInfo] = {}
    stages, first_stage = groups.pp.size(), groups.pp.rank()
    for number, chunk in enumerate(model):
        stage = number * stages + first_stage if stages * len(model) > 1 else None
        scattered = dict(scattered_ranges(chunk))
        for name, parameter, layer, is_shard, in_experts in placed_parameters(unwrapped(chunk)):
            if id(parameter) in params or not parameter.requires_grad:
                continue
            tags, size = vars(parameter), parameter.numel()
            gradient, owned = tags.get("main_grad"), scattered.get(id(parameter))
            is_tied = tags.get("shared_embedding", False)
            if in_experts and groups.expert_tp and parameter.dim() > 1 and "lora" not in name:
                is_shard = True
            params[id(parameter)] = ParamInfo(
                (stage, name),
                parameter,
                parameter.grad if gradient is None else gradient,
                size,
                range(size) if owned is None else owned,
                owned is not None,
                is_shard,
                is_tied or "Embedding" in type(layer).__name__,
                is_tied,
                in_experts,
                not tags.get("allreduce", True),
            )
    return list(params.values())


def ids_of(params: Sequence[ParamInfo]) -> NDArray[np.uint64]:
    """Python's own hash of a string differs between processes."""
    names = [f"{param.key[0]} {param.name}".encode(errors="replace") for param in params]
    return np.array([zlib.crc32(name) << 32 | zlib.crc32(name[::-1]) for name in names], np.uint64)
