"""The process groups of one model. The guard makes none, and never uses the whole world's."""

import math
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist


@dataclass(frozen=True)
class Grid:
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
    def of(cls, model: list[Any], config: Any, tp_group: Any) -> "Grid":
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


def why_unsupported(model: list[Any], config: Any) -> str | None:
    ddp = model[0]
    if not hasattr(ddp, "expert_parallel_buffers"):
        return "it is not in Megatron's DistributedDataParallel, but in FSDP or another wrapper"
    if not isinstance(ddp.pp_group, dist.ProcessGroup):
        return "it is in several pipelines"
    if any(getattr(config, f"{part}gtp_weight_remat_size", 1) > 1 for part in ("", "expert_")):
        return "its weights are rematerialised over GTP ranks"
    return None


def _expert_tp_group(model: list[Any]) -> Any:
    for chunk in model:
        for module in chunk.modules():
            if dispatcher := vars(module).get("token_dispatcher"):
                return getattr(dispatcher, "tp_group", None)
    return None
