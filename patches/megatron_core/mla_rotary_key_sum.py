"""Sum the gradient of latent attention's rotary key over TP, where sequence parallelism is off.

All heads share that key, and each rank has only its own heads' gradient. With sequence parallelism,
gathering the key sums them. The patch adds an all-reduce of one head's width to each layer.
"""

import functools
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    defined,
    mentions,
    target,
)
from mcore_gradfix.patching.introspection import collectives_named

_MODULE = "megatron.core.transformer.multi_latent_attention"
_OF_THE_BRIDGE = "mcore_bridge.model.modules.multi_latent_attention"
_METHOD = "MLASelfAttention.get_query_key_value_tensors"
_KNOWN = {
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "scatter_to_sequence_parallel_region",
    # Those of the fused up-projection, from 0.20 on.
    *("apply", "wgrad_store", "_use_fused_up_proj_grad_quant"),
    "_quantizes_grad_output_to_mxfp8_e4m3",
}


def _probe() -> None:
    if not mentions(target(_MODULE, _METHOD), "k_pos_emb") or _may_sum_it(_MODULE):
        raise Unsupported(f"{_METHOD} is not known to leave the rotary key's gradient partial")


def _may_sum_it(module: str) -> bool:
    return bool(collectives_named(defined(module, _METHOD)) - _KNOWN)


def _tensors(
    module: str, context: Context, wrapped: Any, attention: Any, *args: Any, **kwargs: Any
) -> Any:
    tensors, config = wrapped(attention, *args, **kwargs), attention.config
    group, width, key = attention.pg_collection.tp, config.qk_pos_emb_head_dim, tensors[1]
    if config.sequence_parallel or group.size() == 1 or not width or not key.requires_grad:
        return tensors
    if key.shape[-1] != config.qk_head_dim + width or _may_sum_it(module):
        context.give_up("the rotary key's gradient may be partial here: use sequence parallelism")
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
    trigger="MLA with TP > 1 and sequence parallelism off",
    symptom=Symptom(("direction", "replicas"), needs=("TP",), tensors=("*.linear_kv_down_proj.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/1699",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    probe=_probe,
    hooks=(
        Hook(_MODULE, _METHOD, functools.partial(_tensors, _MODULE)),
        Hook(_OF_THE_BRIDGE, _METHOD, functools.partial(_tensors, _OF_THE_BRIDGE), optional=True),
    ),
)
