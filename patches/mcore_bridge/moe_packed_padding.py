"""Keep the tokens that pad a packed batch out of the router's losses and its expert bias.

ms-swift pads a packed batch so that SP and CP can cut it. mcore-bridge gives the router a padding
mask only for batches that are not packed. The patch makes that mask from the samples' lengths.
Qwen4-Exp's layers drop any mask, so it hands that to their experts too.

To see it, give `mcore-gradfix check --skip moe_packed_padding --` a `megatron sft` command for
Qwen3-30B-A3B, with `--moe_aux_loss_coeff 1e-3` and `--context_parallel_size 2`.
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

_MASK = "padding_mask"


def _forward(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, model, *args, **kwargs)
    packing: Any = given.get("packed_seq_params")
    extra = given.get("extra_block_kwargs") or {}
    lengths = getattr(packing, "seq_lens", None)  # ms-swift's
    if lengths is None or extra.get(_MASK) is not None or not counts_tokens(model):
        return wrapped(model, *args, **kwargs)
    padded = packing.cu_seqlens_q_padded
    bounds = (packing.cu_seqlens_q if padded is None else padded).long()
    if not _may_be_padded(model, bounds, lengths):
        return wrapped(model, *args, **kwargs)
    context.note("kept a packed batch's padding out of the router's counts", log=True)
    mask = padding_mask(model, given["position_ids"].shape[-1], bounds, lengths)
    changes = {"extra_block_kwargs": {**extra, _MASK: mask}}
    return call_with(wrapped, changes, model, *args, **kwargs)


def _layer_forward(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    mask = kwargs.get(_MASK)
    if mask is None or not hasattr(layer.mlp, "router") or not counts_tokens(layer):
        return wrapped(layer, *args, **kwargs)

    def with_the_mask(_: Any, inputs: Any, named: dict[str, Any]) -> Any:
        return inputs, {_MASK: mask, **named} if len(inputs) == 1 else named

    context.note("gave Qwen4-Exp's routers the padding mask (was dropped)", log=True)
    with layer.mlp.register_forward_pre_hook(with_the_mask, with_kwargs=True):
        return wrapped(layer, *args, **kwargs)


def _may_be_padded(model: Any, bounds: Any, lengths: Any) -> bool:
    if bounds.is_cpu and lengths.is_cpu:
        return bool(lengths.sum() < bounds[-1])
    return _shapes_allow_padding(model, bounds, lengths)


def _shapes_allow_padding(model: Any, bounds: Any, lengths: Any) -> bool:
    """With no host sync. Only CP pads a sample; other padding is sequences of its own."""
    return bool(model.config.context_parallel_size > 1 or len(bounds) - 1 > len(lengths))


PATCH = Patch(
    name="moe_packed_padding",
    fault="The padding of a packed batch counts in the router's losses and its expert bias",
    trigger="MoE with padding_free, which is the default, and sequence parallelism, CP or FP8",
    symptom=Symptom(("direction",), needs=("SP|CP",), tensors=("*.router.*",)),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    hooks=(
        Hook(
            "mcore_bridge.model.gpt_model",
            "GPTModel.forward",
            _forward,
            takes=("position_ids", "packed_seq_params", "extra_block_kwargs"),
        ),
        Hook(
            "mcore_bridge.model.gpts.qwen4_exp",
            "Qwen4ExpLayer.forward",
            _layer_forward,
            optional=True,
        ),
        MASK_FOR_ANY_ROUTER,
    ),
)
