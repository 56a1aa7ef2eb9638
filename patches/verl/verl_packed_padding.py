"""Keep the tokens that pad verl's packed samples out of the router's losses and its expert bias.

verl pads each sample so that TP and CP can cut it, and tells the router nothing. The patch notes
the samples' lengths as a batch is packed, and gives each MoE layer a mask of its tokens' padding.

It does not cover `use_remove_padding=False`, or verl's older workers that do not use its Megatron
engine.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.packing import (
    MASK_FOR_ANY_ROUTER,
    counts_tokens,
    padding_mask,
)
from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
)

_SAMPLES, _MASK = "mcore_gradfix_samples", "padding_mask"
_PACKERS = {
    "preprocess_thd_no_padding": Releases("0.7.1", "0.7.1"),
    "preprocess_thd_engine": Releases("0.8", "999"),
}


def _pack(_: Context, wrapped: Any, input_ids: Any, /, *args: Any, **kwargs: Any) -> Any:
    packed = wrapped(input_ids, *args, **kwargs)
    setattr(packed[1], _SAMPLES, (input_ids.offsets().diff(), len(input_ids.values())))
    return packed


def _layer(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not the model's own mask, which Megatron cuts for SP on the first pipeline stage alone."""
    packing: Any = kwargs.get("packed_seq_params")
    is_dynamic_cp = getattr(packing, "local_cp_size", None) is not None  # verl masks that itself
    is_ours = hasattr(packing, _SAMPLES) and kwargs.get(_MASK) is None and not is_dynamic_cp
    if not (is_ours and hasattr(layer.mlp, "router") and counts_tokens(layer)):
        return wrapped(layer, *args, **kwargs)
    groups, (lengths, real) = layer.pg_collection, getattr(packing, _SAMPLES)
    tokens = len(args[0] if args else kwargs["hidden_states"])
    tokens *= groups.tp.size() if layer.config.sequence_parallel else 1
    if tokens * groups.cp.size() == real:
        return wrapped(layer, *args, **kwargs)
    context.note("kept a packed batch's padding out of the router's counts", log=True)
    mask = padding_mask(layer, tokens, packing.cu_seqlens_q_padded.long(), lengths)
    return wrapped(layer, *args, **kwargs | {_MASK: mask})


def _expert_bias(_: Context, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before megatron-core 0.21 it takes only a mask that is a column."""
    mask = arguments(wrapped, *args, **kwargs).get(_MASK)
    changes = {} if mask is None else {_MASK: mask.reshape(-1, 1)}
    return call_with(wrapped, changes, *args, **kwargs)


PATCH = Patch(
    name="verl_packed_padding",
    fault="The padding of packed samples counts in the router's losses and its expert bias",
    trigger="MoE in verl with use_remove_padding, which is the default, and TP > 1, CP > 1 or FP8",
    symptom=Symptom(("direction",), needs=("SP|CP",), tensors=("*.router.*",)),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=(),
    package="verl",
    affected=Releases("0.7.1", "0.9.1"),
    idempotent=True,
    hooks=(
        *(
            Hook(
                f"verl.models.mcore.{module}",
                name,
                _pack,
                optional=module != "model_forward",
                releases=releases,
            )
            for module in ("model_forward", "model_forward_fused")
            for name, releases in _PACKERS.items()
        ),
        Hook("megatron.core.transformer.transformer_layer", "TransformerLayer.forward", _layer),
        Hook(
            "megatron.core.transformer.moe.router",
            "TopKRouter._apply_expert_bias",
            _expert_bias,
            takes=(_MASK,),
        ),
        MASK_FOR_ANY_ROUTER,
    ),
)
