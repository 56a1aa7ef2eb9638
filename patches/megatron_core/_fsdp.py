"""`average_in_collective` on Megatron-FSDP, where True is wrong on several paths."""

import sys
import weakref
from types import SimpleNamespace
from typing import Any

from mcore_gradfix.patching import Context

from . import _flag

_PACKAGE = "megatron.core.distributed.fsdp.src.megatron_fsdp"
MODULE, CLASS = f"{_PACKAGE}.megatron_fsdp", "MegatronFSDP"

_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def on_init_buffers(context: Context, wrapped: Any, fsdp: Any, *args: Any, **kwargs: Any) -> Any:
    """Here the groups are known and no scale factor is set yet."""
    _seen.add(fsdp)
    value = bool(_flag.requested(context, fsdp.ddp_config))
    value = value and _flag.honour(context, value, _why_true_fails(fsdp))
    fsdp.ddp_config = _flag.with_flag(context, fsdp.ddp_config, value, fsdp.module)
    return wrapped(fsdp, *args, **kwargs)


def is_megatron_fsdp(model: Any) -> bool:
    return isinstance(model.module, getattr(sys.modules.get(MODULE), CLASS, ()))


def finish_wrapper(context: Context, model: Any) -> None:
    """Make Megatron's adapter show the config in use, or say that its FSDP was built without us."""
    if not is_megatron_fsdp(model):
        return
    fsdp = model.module
    if fsdp in _seen:
        model.ddp_config = fsdp.ddp_config
        return
    flag = getattr(fsdp.ddp_config, _flag.NAME)
    if flag and (reason := _why_true_fails(fsdp)):
        _flag.warn_too_late(context, "Megatron-FSDP", f"its gradients are wrong, because {reason}")
    elif context.options.average_in_collective not in (None, flag):
        _flag.warn_too_late(context, "Megatron-FSDP", f"its flag stays {flag}")


def _why_true_fails(fsdp: Any) -> str | None:
    groups = fsdp.dist_index
    if fsdp.calculate_per_token_loss:
        if not groups.use_hybrid_fsdp:
            return None  # the flag is not read
        outer = groups.get_outer_fsdp_group().size()
        return f"hybrid sharding would average a per-token sum (a factor of 1/{outer})"
    expert_group = groups.get_dp_group(is_expert_parallel=True)
    if expert_group is None:
        return "Megatron-FSDP would look for an expert group that this model does not have"
    factor = groups.get_dp_group().size() / expert_group.size()
    scales_experts = factor != 1 and has_expert_mesh(fsdp) and _has_experts(fsdp.module)
    if scales_experts and not _scales_before_averaging():
        return f"Megatron-FSDP would drop the experts' scale (a factor of x{factor:g})"
    return None


def has_expert_mesh(fsdp: Any) -> bool:
    """0.16 falls back on the dense mesh."""
    mesh = getattr(fsdp.dist_index, "expt_device_mesh", None)
    return mesh is not None and mesh is not fsdp.dist_index.device_mesh


def _has_experts(module: Any) -> bool:
    """The config comes first, so that a pipeline chunk without experts gets the same answer."""
    if getattr(getattr(module, "config", None), "num_moe_experts", None):
        return True
    return any(".experts." in name for name, _ in module.named_parameters())


def _scales_before_averaging() -> bool:
    """Tried on one number, since forks carry the fix under any version."""
    import torch

    buffers = sys.modules[f"{_PACKAGE}.param_and_grad_buffer"]
    grad = torch.ones(1, device="cpu")
    try:
        buffers.gradient_reduce_preprocessing(grad, 0.5, SimpleNamespace(**{_flag.NAME: True}))
    except (AttributeError, TypeError):
        return False  # unknown code, and False is right on all of it
    return bool(grad.item() == 0.5)
