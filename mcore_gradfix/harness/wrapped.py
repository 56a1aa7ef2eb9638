"""Set a wrapped model's weights and read its gradients, under DDP or any of the FSDPs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compare.shards import shard_of
from ..frameworks.megatron.models import unwrapped
from ..frameworks.pytorch import local
from .layout import Layout
from .trainer import whole_gradients
from .weights import parameters_by_global_name, shards_of, stacked_sections


@dataclass(frozen=True)
class _Shard:
    """FSDP's, of the flattened part of a weight that this rank has under TP."""

    name: str
    parameter: Any
    shape: torch.Size
    start: int


def _is_ddp(wrapped: Sequence[Any]) -> bool:
    return hasattr(wrapped[0], "bucket_groups")


def held(wrapped: Sequence[Any], wholes: Mapping[str, Tensor]) -> Iterator[tuple[str, Any, Tensor]]:
    """As `shards_of`. Under FSDP, a parameter is the optimizer's shard, and its part is flat."""
    chunks = [*map(unwrapped, wrapped)]
    if _is_ddp(wrapped):
        yield from shards_of(chunks, wholes)
        return
    sections = stacked_sections(chunks)
    for each in _shards(wrapped):
        stacked = sections.get(each.name, (1,))
        part = shard_of(wholes[each.name], each.name, each.shape, dist.get_rank(), stacked)
        yield (
            each.name,
            each.parameter,
            part.flatten()[each.start :][: local(each.parameter).numel()],
        )


@torch.no_grad()
def set_weights(wrapped: Sequence[Any], optimizer: Any, weights: Mapping[str, Tensor]) -> None:
    """FSDP may take them up only with its next update."""
    for _, parameter, part in held(wrapped, weights):
        local(parameter).copy_(part.reshape(local(parameter).shape))
    if not hasattr(wrapped[0], "param_and_grad_buffer"):  # Megatron-FSDP's shards are the masters
        optimizer.reload_model_params()


@torch.no_grad()
def set_frozen_weights(wrapped: Sequence[Any], weights: Mapping[str, Tensor]) -> None:
    for _, parameter, part in held(wrapped, weights):
        if not parameter.requires_grad:
            local(parameter).copy_(part.reshape(local(parameter).shape))


def gradient_of(wrapped: Sequence[Any], parameter: Any) -> Tensor | None:
    """The memory that the optimizer is about to read, for a parameter that is `held`."""
    names = ("main_grad",) if _is_ddp(wrapped) else ("decoupled_grad", "grad")
    found = (getattr(parameter, name, None) for name in names)
    return next((local(grad) for grad in found if grad is not None), None)


def gradients(wrapped: Sequence[Any], layout: Layout) -> dict[str, Tensor]:
    """All ranks call it. They are whole but for TP, and on the host."""
    if _is_ddp(wrapped):
        found = whole_gradients([*wrapped], [*map(unwrapped, wrapped)])
        return {name: grad.cpu() for name, grad in found.items()}
    trained = [each for each in _shards(wrapped) if each.parameter.requires_grad]
    own = {each.name: (each.start, _flat(gradient_of(wrapped, each.parameter))) for each in trained}
    dist.all_gather_object(of_each_rank := [own] * dist.get_world_size(), own)
    found, rank = {}, dist.get_rank()
    for each in trained:
        split = layout.etp if ".experts." in each.name else layout.tp
        found[each.name] = whole = torch.zeros(each.shape)
        for peer in (*of_each_rank[rank % split :: split], own):  # its own holds over a replica's
            start, values = peer.get(each.name, (0, torch.zeros(0)))
            whole.view(-1)[start : start + len(values)] = values
    return found


def _flat(grad: Tensor | None) -> Tensor:
    return torch.zeros(0) if grad is None else grad.flatten().float().cpu()


def _shards(wrapped: Sequence[Any]) -> Iterator[_Shard]:
    """Megatron-FSDP swaps a module's parameters for the whole ones while it computes."""
    buffers = (getattr(chunk, "param_and_grad_buffer", None) for chunk in wrapped)
    pairs = (pair for each in buffers if each for pair in each.optimizer_named_parameters)
    sharded = {parameter.orig_param: parameter for _, parameter in pairs}
    for name, parameter in parameters_by_global_name([*map(unwrapped, wrapped)]).items():
        parameter = sharded.get(parameter, parameter)
        shape = getattr(parameter, "orig_param", parameter).shape
        yield _Shard(name, parameter, shape, _start_of(parameter, shape))


def _start_of(parameter: Any, shape: torch.Size) -> int:
    count = local(parameter).numel()
    if hasattr(parameter, "megatron_fsdp_slice"):
        return 0 if count == shape.numel() else int(parameter.megatron_fsdp_slice.start)
    start = 0
    for axis, placement in reversed([*enumerate(getattr(parameter, "placements", ()))]):
        if not placement.is_replicate():
            group = parameter.device_mesh.get_group(axis)
            dist.all_gather_object(counts := [0] * group.size(), count, group)
            start, count = start + sum(counts[: group.rank()]), sum(counts)
    return start
