"""Sum the gradient of an adapter that all experts share over EP, whose ranks each hold a copy.

Before 0.5.1 nothing sums it. Later releases do so in a hook on the weight, which sees only a dummy
under `gradient_accumulation_fusion`. Since 0.8 Megatron-Bridge's own trainer replaces that hook
with a sum at the end of the step, but other trainers, such as verl's, are left with it. Before 0.8
the hook of `experts_shared_outer_loras` also sums over ranks that DDP then sums over again.

Here each copy has a hook over EP alone, and its weight gradient is not fused while it has one.

Before 0.5.1, the patch adds an all-reduce of each factor's gradient to each micro-batch. From 0.8,
Megatron-Bridge's own trainer makes this sum, and verl's does not.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    faulty,
    require_as_measured,
)

from ._adapters import (
    PACKAGE,
    PULLS,
    UTILS,
    is_first_time,
    on_wrapping,
    require_measured_adapters,
    shared_by_experts,
)

_OVER_EP = ("_allreduce_shared_expert_grad", "_allreduce_grad_across_ep")
_SUMMED_BY_THE_TRAINER = "expert_parallel_replicated"
_OVER_ALL_RANKS = "_all_reduce_grad"
_HOOKING = {
    "ParallelLinearAdapter._register_shared_expert_grad_sync_hooks": (
        "absent 1d5d55fb89 685a4d4d9e"
    ),
    "ParallelLinearAdapter._allreduce_shared_expert_grad": "absent de9d550ef6",
    "_make_cross_ep_replicated": "absent e14c2f3d0c",
    "mark_expert_parallel_replicated": "absent 658b13169e",
    "SharedOuterGroupedExpertAdapter.forward": "absent 189d820d88 c48b9b0b3a",
}


def _examine() -> Examination:
    require_measured_adapters()
    require_as_measured(UTILS, _HOOKING)
    return faulty("an adapter that experts share has no sum over EP, or one that fusion bypasses")


def _hooks_of(weight: Any) -> dict[str, int]:
    """Megatron-Bridge's and ours, by name."""
    return {
        hook.__name__: key
        for key, hook in (weight._backward_hooks or {}).items()
        if getattr(hook, "__module__", None) in (UTILS, __name__)
    }


def _mend(context: Context, root: Any) -> None:
    for adapter, factor, group in shared_by_experts(root):
        weight = factor.weight
        if not weight.requires_grad or not is_first_time(factor, "summed"):
            continue
        hooks = _hooks_of(weight)
        if _OVER_ALL_RANKS in hooks:
            if _has_data_parallel_replicas():
                del weight._backward_hooks[hooks[_OVER_ALL_RANKS]]
                _add_hook(weight, group)
                context.changed("that experts share summed over DP once, not twice", 1)
        elif group.size() == 1:
            continue
        elif not hooks and not hasattr(adapter, "ep_group"):  # it knows nothing of EP
            _add_hook(weight, group)
            context.changed("that experts share summed over EP (was partial)", 1)
        elif not (hooks.keys() & {*_OVER_EP} or hasattr(weight, _SUMMED_BY_THE_TRAINER)):
            context.give_up(
                "cannot tell whether the adapters that experts share are summed over EP"
            )
            return
        _unfuse_while_hooked(context, factor)


def _has_data_parallel_replicas() -> bool:
    from megatron.core import parallel_state

    return bool(parallel_state.get_expert_data_parallel_world_size() > 1)


def _add_hook(weight: Any, group: Any) -> None:
    import torch

    def sum_over_ep(grad: Any) -> Any:
        summed = grad.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(summed, group=group)
        return summed

    if group.size() > 1:
        weight.register_hook(sum_over_ep)


def _unfuse_while_hooked(context: Context, factor: Any) -> None:
    """Not before the forward pass: a trainer that sums by itself takes the hook off until then."""

    def unfuse(layer: Any, _: Any) -> None:
        if layer.gradient_accumulation_fusion and _hooks_of(layer.weight):
            layer.gradient_accumulation_fusion = False
            context.changed("that experts share kept out of fusion, which hid them from the sum", 1)

    if factor.gradient_accumulation_fusion:
        factor.register_forward_pre_hook(unfuse)


PATCH = Patch(
    name="adapter_ep_sum",
    fault="An adapter that all experts share is not summed over EP, and its copies drift",
    trigger="Megatron-Bridge's default LoRA on experts with EP > 1: before 0.5.1 always, and "
    "later with gradient_accumulation_fusion",
    symptom=Symptom(("replicas", "factor"), needs=("EP|DP",), tensors=("*.experts.*.adapter.*",)),
    harm={Harm.DRIFT: "", Harm.FACTOR_ON_SOME: ""},
    upstream=(f"{PULLS}/5396",),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(on_wrapping(_mend),),
    fix_model=_mend,
)
