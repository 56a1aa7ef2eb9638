"""The process groups of one model. The guard makes none, and never uses the whole world's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from ..frameworks.megatron.config import uses_gtp
from ..frameworks.megatron.models import groups
from ..patching.exchange import gather

Gathered = tuple[NDArray[Any], NDArray[np.bool_]]
"""Each peer's rows in this rank's order, and whether all peers have each."""


@dataclass(frozen=True)
class ProcessGroups:
    tp: Any
    dp: Any
    """With the context-parallel ranks."""
    pp: Any
    expert_tp: Any
    """`None`, like `expert_dp`, where this stage does not use it."""
    expert_dp: Any
    expert_stride: int | None
    """Experts left among the dense parameters have a replica on every so-manieth TP rank."""

    @classmethod
    def of(cls, model: list[Any], config: Any, tp_group: Any) -> "ProcessGroups":
        ddp = model[0]
        tp = ddp.tp_group if tp_group is None else tp_group
        has_experts = any(chunk.expert_parallel_buffers for chunk in model)
        etp = config.expert_tensor_parallel_size
        repeats = config.num_moe_experts and config.expert_model_parallel_size == 1
        return cls(
            tp=tp,
            dp=ddp.dp_cp_group,
            pp=ddp.pp_group,
            expert_tp=_expert_tp_group(model) if config.num_moe_experts and etp > 1 else None,
            expert_dp=ddp.expt_dp_group if has_experts else None,
            expert_stride=etp if repeats and etp < tp.size() else None,
        )

    @property
    def axes(self) -> tuple[Any, ...]:
        """What is passed along each of these in turn reaches every rank of the model."""
        return self.tp, self.dp, self.pp

    @property
    def is_first(self) -> bool:
        return all(group.rank() == 0 for group in self.axes)

    @property
    def spans_the_job(self) -> bool:
        return bool(math.prod(group.size() for group in self.axes) == dist.get_world_size())


def has_peers(group: Any) -> bool:
    return group is not None and group.size() > 1


def why_unsupported(model: list[Any], config: Any) -> str | None:
    if not hasattr(model[0], "expert_parallel_buffers"):
        return "it is not in Megatron's DistributedDataParallel, but in FSDP or another wrapper"
    if groups(model[0])["pp"] is None:
        return "it is in several pipelines"
    if uses_gtp(config):
        return "its weights are rematerialised over GTP ranks"
    return None


def _expert_tp_group(model: list[Any]) -> Any:
    for chunk in model:
        for module in chunk.modules():
            if dispatcher := vars(module).get("token_dispatcher"):
                return getattr(dispatcher, "tp_group", None)
    return None


@dataclass(frozen=True)
class PeerGroup:
    """The ranks that hold either replicas of a parameter or its other shards."""

    label: str
    group: Any
    stride: int = 1
    hold_copies: bool = False
    """Whether they are known to hold the same shard."""

    @property
    def size(self) -> int:
        return 1 if self.group is None else int(self.group.size()) // self.stride

    def gather(self, rows: NDArray[Any]) -> Gathered:
        """Rows are about parameters, and are lined up by their `id`."""
        parts = gather(self.group, rows.tobytes())
        if self.stride > 1:
            parts = parts[self.group.rank() % self.stride :: self.stride]
        found, everywhere = np.zeros((len(parts), len(rows)), rows.dtype), np.ones(len(rows), bool)
        for rank, part in enumerate(parts):
            theirs = np.frombuffer(part, rows.dtype)
            if np.array_equal(theirs["id"], rows["id"]):
                found[rank] = theirs
                continue
            _, here, there = np.intersect1d(rows["id"], theirs["id"], return_indices=True)
            found[rank, here] = theirs[there]
            everywhere &= np.isin(rows["id"], theirs["id"])
        return found, everywhere
