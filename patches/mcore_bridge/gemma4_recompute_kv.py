"""Send the gradient of Gemma 4's shared keys and values back to the layer that made them.

That layer hands them on through a dict, around the checkpoint. Under full recomputation it does so
with autograd off, so what the later layers send back is dropped. The patch collects it, and adds it
when the layer is recomputed.

To see it, run `megatron sft` for one step on Gemma 4 E2B, with `--recompute_granularity full` and
with `none`, and compare `grad_norm`.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    require_as_measured,
)

from ._gemma4 import ATTENTION, MODULE, SHARED

_BLOCK = "mcore_bridge.model.modules.transformer_block"
_MEASURED_BLOCK = {
    "TransformerBlock._checkpointed_forward": "5fa6d24b23",
    "_checkpoint_flatten": "c134e0cc54",
    "_checkpoint_unflatten": "f910f5f0d1",
}


def _examine() -> Examination:
    require_as_measured(MODULE, {ATTENTION: "4f910f76df a5924d0bf0"})
    require_as_measured(_BLOCK, _MEASURED_BLOCK)
    return faulty("shared keys and values leave a checkpoint without being its outputs")


def _attend(context: Context, wrapped: Any, attention: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    shared, kind = kwargs.get(SHARED), attention.layer_type
    recomputes = attention.training and attention.config.recompute_granularity == "full"
    if shared is None or not recomputes:
        return wrapped(attention, *args, **kwargs)
    before = shared.get(kind)
    result = wrapped(attention, *args, **kwargs)
    if (stored := shared.get(kind)) is before:
        return result
    if not torch.is_grad_enabled():
        # Leaves, in whose `grad` the later layers' gradient adds up.
        shared[kind] = tuple(each.detach().requires_grad_() for each in stored)
    elif before is not None:
        for leaf, recomputed in zip(before, stored, strict=True):
            if leaf.is_leaf and leaf.grad is not None and recomputed.requires_grad:
                context.note("gave shared keys and values their gradient (was lost)", log=True)
                recomputed.register_hook(leaf.grad.add)
                leaf.grad = None
    return result


PATCH = Patch(
    name="gemma4_recompute_kv",
    fault="Layers that share an earlier one's keys and values send it no gradient, on any layout",
    trigger="Gemma 4 with shared keys and values, such as E2B and E4B, and full recomputation",
    symptom=Symptom(("direction",), needs=("gemma4",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    examine=_examine,
    hooks=(Hook(MODULE, ATTENTION, _attend),),
)
