"""`average_in_collective` on Megatron-FSDP, where True is wrong on several paths."""

import weakref
from typing import Any

from mcore_gradfix.frameworks.megatron.models import is_accumulating
from mcore_gradfix.patching import Context, target

from . import _flag, _fsdp_trial

_PACKAGE = "megatron.core.distributed.fsdp.src.megatron_fsdp"
MODULE, CLASS = f"{_PACKAGE}.megatron_fsdp", "MegatronFSDP"
INIT_BUFFERS = f"{CLASS}._init_fsdp_param_and_grad_buffer"

_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def on_init_buffers(context: Context, wrapped: Any, fsdp: Any, *args: Any, **kwargs: Any) -> Any:
    """Here the groups are known and no scale factor is set yet."""
    _seen.add(fsdp)
    requested = _flag.requested(context, fsdp.ddp_config)
    if requested is None:
        context.note("left the flag False, because Megatron-FSDP fuses its scale into the sum")
    value = bool(requested) and _flag.honour(context, True, _why_true_fails(context, fsdp))
    fsdp.ddp_config = _flag.with_flag(context, fsdp.ddp_config, value, fsdp.module)
    result = wrapped(fsdp, *args, **kwargs)
    if not value and _rescales_what_has_accumulated(fsdp):
        fsdp.register_forward_pre_hook(lambda *_: _stop_if_accumulating(context))
    return result


def _stop_if_accumulating(context: Context) -> None:
    if is_accumulating():
        context.stop(
            "without the flag, this Megatron-FSDP scales the accumulated gradient again for each "
            "micro-batch. Reduce gradients in fp32 with gradient_reduce_div_fusion, or set the flag"
        )


def _rescales_what_has_accumulated(fsdp: Any) -> bool:
    """MindSpeed's reduction scales the new gradient, and its helper may scale the local buffer."""
    groups = fsdp.param_and_grad_buffer.parameter_groups
    buffers = (fsdp.grad_reduce_pipeline.get_fsdp_buffer(n) for n in range(len(groups)))
    dtypes = {b.dtype for b in buffers if b and b.gradient_scaling_factor not in (None, 1)}
    fuses = fsdp.ddp_config.gradient_reduce_div_fusion
    totals = (_fsdp_trial.after_a_reduction(0.25, fuses=fuses, dtype=dtype) for dtype in dtypes)
    return any(total in ((1 + 1) * 0.25, 1 + 0.25**2) for total in totals)  # either is scaled anew


def is_megatron_fsdp(model: Any) -> bool:
    return isinstance(model.module, target(MODULE, CLASS) or ())


def hybrid_fsdp_in(model: Any) -> Any:
    """The Megatron-FSDP that `model` wraps, if that has several instances."""
    fsdp = getattr(model, "_modules", {}).get("module")
    index = getattr(fsdp, "__dict__", {}).get("dist_index")
    return fsdp if getattr(index, "use_hybrid_fsdp", False) else None


def finish_wrapper(context: Context, model: Any) -> None:
    """Make Megatron's adapter show the config in use, or say that its FSDP was built without us."""
    if not is_megatron_fsdp(model):
        return
    fsdp = model.module
    if fsdp in _seen:
        model.ddp_config = fsdp.ddp_config
        return
    flag = getattr(fsdp.ddp_config, _flag.NAME)
    if flag and (reason := _why_true_fails(context, fsdp)):
        context.too_late(f"with the flag, {reason}", before="the model is wrapped in Megatron-FSDP")
    elif context.options.average_in_collective not in (None, flag):
        _flag.warn_that_it_stays(context, "Megatron-FSDP", flag)


def _why_true_fails(context: Context, fsdp: Any) -> str | None:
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
    if not scales_experts or (total := _fsdp_trial.after_a_reduction(0.25, averages=True)) == 1.25:
        return None
    if total is None and not _fsdp_trial.reducer().__module__.startswith(_PACKAGE):
        context.give_up(
            f"another library has replaced {_fsdp_trial.REDUCER}, so the flag stays True; if "
            f"that library does not scale the experts' gradients, they get x{factor:g}"
        )
        return None
    return f"Megatron-FSDP would drop the experts' scale (a factor of x{factor:g})"


def has_expert_mesh(fsdp: Any) -> bool:
    """0.16 falls back on the dense mesh."""
    mesh = getattr(fsdp.dist_index, "expt_device_mesh", None)
    return mesh is not None and mesh is not fsdp.dist_index.device_mesh


def _has_experts(module: Any) -> bool:
    """The config comes first, so that a pipeline chunk without experts gets the same answer."""
    if getattr(getattr(module, "config", None), "num_moe_experts", None):
        return True
    return any(".experts." in name for name, _ in module.named_parameters())
