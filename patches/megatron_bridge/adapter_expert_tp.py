"""Complete an adapter's sums where Megatron leaves its base layer's collectives to the caller.

Experts under expert TP, and a shared expert under `moe_shared_expert_overlap`, return a partial sum
that their caller adds up over the ranks. Megatron-Bridge's adapter returns its whole output on each
rank, so that is counted once for each. Under expert TP it also lacks the sums between its own two
factors, and before 0.6 it gets no gradient when it pads its tokens.

Here the factors' sums are turned on, and each rank returns its own columns, with zeros around them.

For each adapted layer and micro-batch, one or two all-reduces of the small tensor between the
factors take the place of an all-gather of the output.
"""

import functools
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    faulty,
    require_as_measured,
    target,
)

from ._adapters import (
    ISSUES,
    PACKAGE,
    UTILS,
    adapted,
    among_zeros,
    has_sharded_factors,
    is_first_time,
    is_on_replicated_base,
    leaves_its_sum_to_the_caller,
    on_wrapping,
    require_measured_adapters,
)

_GATHER = "_gather_along_last_dim"  # of an adapter that has factors for each expert
_FOR_EACH_EXPERT = {
    "GroupedExpertLinearAdapter.forward": (
        "absent dafc3dfedd-f349c5 a82cbc1183-f349c5 db15078eb2-f349c5 22d643d9fb-f349c5"
    ),
    "GroupedExpertLinearAdapter._forward_per_expert": "absent f8893451aa 1e6fa68aef 96693f2311",
    "GroupedExpertLinearAdapter._gather_along_last_dim": (
        "absent 2bb0bdecb5-7d57f9 29744e49cb-7d57f9"
    ),
}


def _examine() -> Examination:
    require_measured_adapters()
    require_as_measured(UTILS, _FOR_EACH_EXPERT)
    return faulty("an adapter returns its whole output where its base returns a partial sum")


def _mend(context: Context, root: Any) -> None:
    for base, adapter in adapted(root):
        group = _group_that_the_caller_sums_over(base, adapter)
        if group is None or group.size() == 1 or not is_first_time(adapter, "completed"):
            continue
        (_complete_per_expert if hasattr(adapter, _GATHER) else _complete)(adapter, group)
        context.changed("of experts' adapters counted once over their shards", 2)


def _group_that_the_caller_sums_over(base: Any, adapter: Any) -> Any:
    from megatron.core import parallel_state

    if hasattr(adapter, _GATHER):
        own = getattr(adapter, "expert_tp_group", None)  # from 0.5.1
        return own or parallel_state.get_expert_tensor_parallel_group()
    if not has_sharded_factors(adapter) or is_on_replicated_base(adapter):
        return None
    is_hit = adapter.is_expert or (adapter.input_is_parallel and leaves_its_sum_to_the_caller(base))
    return adapter.linear_out.tp_group if is_hit else None


def _complete(adapter: Any, group: Any) -> None:
    adapter.linear_out.explicit_expert_comm = False  # it then sums its input's gradient
    if adapter.input_is_parallel:
        adapter.linear_in.explicit_expert_comm = False  # it then sums its output
        adapter.linear_out.gather_output = False
        adapter.linear_out.register_forward_hook(
            lambda _, __, output: (among_zeros(group, output[0]), output[1])
        )


def _complete_per_expert(adapter: Any, group: Any) -> None:
    """Its gather is outside autograd. With zeros in its place, the factors meet in a plain sum."""
    from megatron.core import tensor_parallel

    def summed(_: Any, inputs: tuple[Any]) -> Any:
        whole = tensor_parallel.reduce_from_tensor_model_parallel_region(inputs[0], group=group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(whole, group=group)

    setattr(adapter, _GATHER, functools.partial(among_zeros, group))
    adapter.activation.register_forward_pre_hook(summed)


def _pad(_: Context, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where padding is outside autograd, it only serves expert TP, which needs none."""
    if _keeps_the_gradient(target(UTILS, "unpad_seq_to_mult")):
        return wrapped(*args, **kwargs)
    return arguments(wrapped, *args, **kwargs)["x"], 0


@functools.cache
def _keeps_the_gradient(unpad: Any) -> bool:
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        padded = torch.ones(2, 1, device="cpu", requires_grad=True).clone()
        return unpad(padded, 1).grad_fn is not None


PATCH = Patch(
    name="adapter_expert_tp",
    fault="An expert's adapter is added once for each rank that shards it, and lacks the sums "
    "between its factors",
    trigger="Megatron-Bridge's LoRA on experts with ETP > 1, or on a shared expert with TP > 1 "
    "and moe_shared_expert_overlap",
    symptom=Symptom(("direction",), needs=("TP|ETP",), tensors=("*.adapter.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(f"{ISSUES}/5634",),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(on_wrapping(_mend), Hook(UTILS, "pad_seq_to_mult", _pad, takes=("x", "mult"))),
    fix_model=_mend,
)
