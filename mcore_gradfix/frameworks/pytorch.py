"""Plain torch: what a `torch.optim` optimizer is about to apply, under DDP, FSDP2 or DTensor."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..patching.framework import LocalParameter

# DDP's, torch.compile's, activation checkpointing's and FSDP1's.
_WRAPPERS = re.compile(
    r"^(module\.)+|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor. `to_local` would add a node to the autograd graph."""
    return getattr(tensor, "_local_tensor", tensor)


def is_distributed_shard(tensor: Any) -> bool:
    return not all(each.is_replicate() for each in getattr(tensor, "placements", ()))


def local_parameters(
    optimizer: Any, models: Sequence[Any], clipped_by: Mapping[int, Any]
) -> Iterator[LocalParameter]:
    """The optimizer's, then the models' frozen ones. `clipped_by` is by a parameter's id."""
    named = _named_parameters(models)
    loss_scale = getattr(optimizer, "grad_scale", None)  # which a fused optimizer takes off itself
    trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    for number, parameter in enumerate(trained):
        name, _ = named.get(id(parameter), (f"{type(optimizer).__name__}.{number}.parameter", None))
        held = LocalParameter(name, local(parameter), is_shard=is_distributed_shard(parameter))
        if (gradient := parameter.grad) is None:
            yield held
            continue
        addends, averaged = _pending_reduction(gradient)
        factor = clipped_by.get(id(parameter), 1.0)
        yield held._replace(
            gradient=local(gradient).to_dense(),
            scale=factor * averaged * (1.0 if loss_scale is None else loss_scale),
            addends=addends,
            clipped_by=factor,
        )
    for name, parameter in named.values():
        if not parameter.requires_grad:
            yield LocalParameter(name, local(parameter), is_trained=False)


def _pending_reduction(gradient: Any) -> tuple[int, int]:
    """Over how many ranks a DTensor is yet to be added up, and by what the sum is divided."""
    pending = [
        (gradient.device_mesh.size(dim), placement.reduce_op)
        for dim, placement in enumerate(getattr(gradient, "placements", ()))
        if placement.is_partial()
    ]
    return math.prod(n for n, _ in pending), math.prod(n for n, op in pending if op == "avg")


def _named_parameters(models: Sequence[Any]) -> dict[int, tuple[str, Any]]:
    """By id. Where a script calls several models, their classes tell their names apart."""
    inner = {id(each) for model in models for each in model.modules() if each is not model}
    outermost = [model for model in models if id(model) not in inner]
    found: dict[int, tuple[str, Any]] = {}
    count: Counter[str] = Counter()
    for model in outermost:
        kind = type(model).__name__
        prefix = f"{kind}_{count[kind]}." if len(outermost) > 1 else ""
        count[kind] += 1
        for name, parameter in model.named_parameters():
            found.setdefault(id(parameter), (prefix + without_wrappers(name), parameter))
    return found
