"""The parameters that torch's FSDP2 ignores, and reducing their gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def parameter_groups(model: nn.Module) -> Iterator[Any]:
    """FSDP has no public way to ask which parameters it manages, or over which mesh."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def ignored_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    managed = {
        getattr(managed, form, None)
        for group in parameter_groups(model)
        for managed in group.fsdp_params
        for form in ("sharded_param", "_unsharded_param")
    }
    return {name: p for name, p in model.named_parameters() if p not in managed}


@torch.no_grad()
def all_reduce_gradients(
    parameters: Sequence[Tensor], groups: Sequence[Any], divisor: int = 1, is_new: bool = True
) -> None:
    """Sum over each group in turn, with one collective for each.

    Ranks may differ in which parameters have a gradient, so that travels along, as does
    `is_new`: if it is true on no rank, the gradients were summed before and stay as they are.
    """
    if not parameters:
        return
    wide = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    parts = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]
    flags = [is_new, *(p.grad is not None for p in parameters)]
    flat = torch.cat(
        [*(part.flatten().to(wide) for part in parts), parts[0].new_tensor(flags, dtype=wide)]
    )
    for group in groups:
        dist.all_reduce(flat, group=group)

    *sums, flag_sums = flat.split([*(part.numel() for part in parts), len(flags)])
    new_anywhere, *present_anywhere = flag_sums.tolist()
    for parameter, grad, part, total, present in zip(
        parameters, grads, parts, sums, present_anywhere, strict=True
    ):
        if new_anywhere and present:
            part.copy_(total.view_as(part) / divisor)
            parameter.grad = grad
