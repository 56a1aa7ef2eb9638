"""Interleave canonical LoRA's queries, keys and values rightly when ranks share a key head.

With fewer key heads than TP ranks, a rank holds a part of a head, and upstream fills the head up
with other tokens. Here the three are gathered over TP, interleaved whole, and cut again.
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
    arguments,
    faulty,
    require_as_measured,
)

from ._adapters import PACKAGE, PEFT

_MODULE, _PROJECTIONS = f"{PEFT}.canonical_lora", ("query", "key", "value")
_MEASURED = {
    "LoRALinearSplitQKV.forward": "b1ba60725e 54e5e11832 54ff7bcefb",
    "LoRALinearSplitQKV._interleave_qkv": "6dfb37e698",
}


def _examine() -> Examination:
    require_as_measured(_MODULE, _MEASURED)
    return faulty("each rank interleaves its shards as if they were whole heads")


def _interleave(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import tensor_parallel

    given = arguments(wrapped, layer, *args, **kwargs)
    if given["key"].shape[-1] % layer.to_wrap.config.kv_channels == 0:
        return wrapped(layer, *args, **kwargs)
    group = layer.to_wrap.tp_group
    whole = (
        tensor_parallel.gather_from_tensor_model_parallel_region(given[name], group=group)
        for name in _PROJECTIONS
    )
    context.changed_in(layer, "of attention kept to their own tokens", layer.adapter.parameters())
    interleaved = wrapped(layer, *whole)
    return tensor_parallel.scatter_to_tensor_model_parallel_region(interleaved, group=group)


PATCH = Patch(
    name="canonical_lora_heads",
    fault="Canonical LoRA adds its queries, keys and values to the wrong heads and tokens",
    trigger="Megatron-Bridge's canonical LoRA with more TP ranks than key heads",
    symptom=Symptom(("direction",), needs=("TP",), tensors=("*.adapter.adapter_[qkv].*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(Hook(_MODULE, "LoRALinearSplitQKV._interleave_qkv", _interleave, takes=_PROJECTIONS),),
)
