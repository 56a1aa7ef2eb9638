"""Pure-SUM gradient reduction for a training loop on torch's FSDP2.

summed = reduce_sum(model)
for batch in micro_batches:
    (token_losses(model, batch).sum() / global_tokens).backward()
summed.finish()
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .parameters import all_reduce_gradients, ignored_parameters, parameter_groups

_SETTERS = ("set_gradient_divide_factor", "set_force_sum_reduction_for_comms")


def reduce_sum(model: nn.Module, *, exclude: Iterable[nn.Parameter] = ()) -> "SumReduction":
    """Make every gradient the sum over the data-parallel ranks, with no world-size factor.

    Call it on every rank, after the last `fully_shard` and once the parameters are materialised.
    Setting FSDP's options on the root alone would leave the nested modules averaging.

    Args:
        model: A module that is, or contains, the `fully_shard` modules.
        exclude: Parameters that FSDP ignores and that differ between ranks, such as experts
            under expert parallelism. They are left for you to reduce.

    Raises:
        ValueError: Nothing in `model` is sharded, or a sum would mix different shards.
        RuntimeError: This torch cannot reduce with a pure SUM.
    """
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("the model has no fully_shard module; call reduce_sum after fully_shard")
    if not all(hasattr(FSDPModule, setter) for setter in _SETTERS):
        raise RuntimeError(f"reduce_sum needs torch 2.8 or later, not {torch.__version__}")
    excluded = set(exclude)
    ignored = {name: p for name, p in ignored_parameters(model).items() if p not in excluded}
    meshes = [group.mesh_info.mesh for group in parameter_groups(model)]
    groups = max(meshes, key=DeviceMesh.size).get_all_groups() if meshes else []
    for name, parameter in ignored.items():
        _require_replicated(name, parameter, groups)

    for module in modules:
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    return SumReduction(ignored, groups)


class SumReduction:
    """Sums what FSDP does not: the gradients of the parameters that it ignores."""

    def __init__(self, ignored: dict[str, nn.Parameter], groups: list[dist.ProcessGroup]) -> None:
        self._ignored, self._groups = ignored, groups
        self._unsummed = False
        # These hooks also keep this object, and so its check, alive as long as the model.
        for parameter in ignored.values():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
        reference = weakref.ref(self)
        handle = register_optimizer_step_pre_hook(
            lambda optimizer, *_: _require_finished(reference(), optimizer)
        )
        weakref.finalize(self, handle.remove)

    def _on_gradient(self, _: Tensor) -> None:
        self._unsummed = True

    def finish(self) -> None:
        """Call on every rank once a step, after the last backward and before clipping."""
        trained = {name: p for name, p in self._ignored.items() if p.requires_grad}
        for name, parameter in trained.items():
            _require_replicated(f"the gradient of {name}", parameter.grad, self._groups)
        all_reduce_gradients(list(trained.values()), self._groups, is_new=self._unsummed)
        self._unsummed = False


def _require_finished(reduction: SumReduction | None, optimizer: torch.optim.Optimizer) -> None:
    if reduction is None or not reduction._unsummed:
        return
    stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if names := [name for name, p in reduction._ignored.items() if p in stepped]:
        raise RuntimeError(
            f"FSDP ignores {names[0]}, and its gradient has not been summed: call finish() on "
            "what reduce_sum returned before the optimizer's step"
        )


def _require_replicated(name: str, tensor: Tensor | None, groups: Sequence[Any]) -> None:
    if not isinstance(tensor, DTensor):
        return
    peers = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    for dim, placement in enumerate(tensor.placements):
        along = dist.get_process_group_ranks(tensor.device_mesh.get_group(dim))
        if not placement.is_replicate() and len(peers.intersection(along)) > 1:
            raise ValueError(
                f"{name} is {placement!r} over data-parallel ranks, so it cannot be summed over "
                "them; pass the parameter in exclude, and reduce it yourself"
            )
