"""Sum the gradient of latent attention's rotary key over TP.

All heads share that key, and each rank has only its own heads' gradient. With sequence parallelism,
gathering the key sums them, unless the down-projection is column-parallel. The patch adds an
all-reduce of one head's width to each layer.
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
    target,
)
from mcore_gradfix.patching.examination import Answer

from ._copies import gravest
from ._mla_trial import BRIDGE, CORE, METHOD, finding_for


def _examine() -> Examination:
    if (with_sp := finding_for(CORE, sp=True)).answer is Answer.FAULTY:
        return with_sp
    if target(BRIDGE, METHOD) is None:
        return finding_for(CORE)
    return gravest(finding_for(CORE), finding_for(BRIDGE))


def _splits_the_down_projection(attention: Any) -> bool:
    """An adapter's wrapper keeps the layer in `to_wrap`, or gives its weight as its own."""
    layer, config = getattr(attention, "linear_kv_down_proj", None), attention.config
    weight = getattr(getattr(layer, "to_wrap", layer), "weight", None)
    whole = config.kv_lora_rank + config.qk_pos_emb_head_dim
    return weight is not None and len(weight) * attention.pg_collection.tp.size() == whole


def _tensors(
    module: str, context: Context, wrapped: Any, attention: Any, *args: Any, **kwargs: Any
) -> Any:
    tensors, config = wrapped(attention, *args, **kwargs), attention.config
    group, width, key = attention.pg_collection.tp, config.qk_pos_emb_head_dim, tensors[1]
    if group.size() == 1 or not width or not key.requires_grad:
        return tensors
    if (sp := config.sequence_parallel) and not _splits_the_down_projection(attention):
        return tensors
    if (answer := finding_for(module, sp).answer) is Answer.FIXED:
        return tensors
    if answer is Answer.UNKNOWN or key.shape[-1] != config.qk_head_dim + width:
        context.give_up(
            "the rotary key's gradient may be partial here: use sequence parallelism, with a "
            "down-projection that is not split"
        )
        return tensors

    def summed(grad: Any) -> Any:
        import torch

        total = grad[..., -width:].sum(-2)
        torch.distributed.all_reduce(total, group=group)
        grad = grad.clone()
        grad[..., -width:] = 0  # the heads' parts are added up next, so one can carry it all
        grad[..., 0, -width:] = total
        return grad

    context.note("summed the rotary key's gradient over TP (was partial)", log=True)
    key.register_hook(summed)
    return tensors


PATCH = Patch(
    name="mla_rotary_key_sum",
    fault="The rotary key of latent attention gets the gradient of one rank's heads alone",
    trigger="MLA with TP > 1, and sequence parallelism off or a column-parallel down-projection",
    symptom=Symptom(("direction", "replicas"), needs=("TP",), tensors=("*.linear_kv_down_proj.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/1699",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(
        Hook(CORE, METHOD, functools.partial(_tensors, CORE)),
        Hook(BRIDGE, METHOD, functools.partial(_tensors, BRIDGE), optional=True),
    ),
)
