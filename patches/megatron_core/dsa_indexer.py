"""Give the sparse-attention indexer, which only its own loss trains, one gradient on any layout.

The schedule never sets that loss's scale, so it grows with the number of micro-batches and
ignores loss scaling. Under SP the indexer computes on the gathered sequence, yet is summed.
"""

import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments, mentions
from mcore_gradfix.sync import Sync, set_sync, sync_of

_DSA = "megatron.core.transformer.experimental_attention_variant.dsa"
_SCHEDULES, _CALC_LOSS = "megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss"
_SCALER = "DSAIndexerLossAutoScaler"

# Like the scale itself, set by the latest forward step and read during backward.
_weight_by_tokens = False


def _not_needed() -> str | None:
    calc_loss = getattr(sys.modules[_SCHEDULES], _CALC_LOSS, None)
    setters = (_SCALER, "_get_experimental_attention_variant_loss_scale_func")
    if any(mentions(calc_loss, setter) for setter in setters):
        return "this release's schedule sets the indexer's loss scale"
    return None


def _calc_loss(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    global _weight_by_tokens
    result = wrapped(*args, **kwargs)
    given = arguments(wrapped, *args, **kwargs)
    config = given["config"]
    if not getattr(config, "dsa_indexer_loss_coeff", None) or _not_needed():
        return result
    import torch

    scale = torch.ones((), device=torch.cuda.current_device())
    if config.grad_scale_func is not None:
        scale = config.grad_scale_func(scale).reshape(())
    _weight_by_tokens = config.calculate_per_token_loss
    if _weight_by_tokens:
        context.note("weighted the indexer's loss by its tokens (removed /tokens)", log=True)
    else:
        scale = scale / given["num_microbatches"]
        context.note("averaged the indexer's loss (removed x micro-batches)", log=True)
    getattr(sys.modules[_DSA], _SCALER).set_loss_scale(scale)
    return result


def _attach(_: Context, wrapped: Any, output: Any, loss: Any) -> Any:
    attached = wrapped(output, loss)
    tokens = output.shape[0] * output.shape[1]

    def weight_the_loss(grads: tuple[Any, Any], _: Any) -> tuple[Any, Any] | None:
        return (grads[0], grads[1] * tokens) if _weight_by_tokens else None

    if loss.requires_grad and attached.grad_fn is not None:
        attached.grad_fn.register_hook(weight_the_loss)
    return attached


def _fix_model(context: Context, model: Any) -> None:
    for indexer in model.modules():
        if not isinstance(indexer, sys.modules[_DSA].DSAIndexer) or not _gathers(indexer):
            continue
        config = indexer.config
        summed = [
            p for p in indexer.parameters() if sync_of(p, config.sequence_parallel) is Sync.SUM
        ]
        for parameter in summed:
            set_sync(parameter, Sync.AVERAGE)
        tp = config.tensor_model_parallel_size
        context.changed_in(indexer, f"averaged over TP, not summed (removed x{tp})", summed)


def _gathers(indexer: Any) -> bool:
    """Without its loss it has no gradient, and averaging would only add a collective."""
    methods = ("forward_before_topk", "forward_with_scores")
    return bool(getattr(indexer.config, "dsa_indexer_loss_coeff", None)) and any(
        mentions(getattr(type(indexer), name, None), "gather_from_sequence_parallel_region")
        for name in methods
    )


PATCH = Patch(
    name="dsa_indexer",
    fault="The indexer's gradient grows with TP and with the number of micro-batches",
    trigger="DeepSeek sparse attention with dsa_indexer_loss_coeff above zero",
    upstream=tuple(f"https://github.com/NVIDIA/Megatron-LM/issues/{n}" for n in (4070, 5244)),
    package="megatron-core",
    affected=Releases("0.16.0", "0.18.2"),
    not_needed=_not_needed,
    hooks=(Hook(_SCHEDULES, _CALC_LOSS, _calc_loss), Hook(_DSA, f"{_SCALER}.apply", _attach)),
    fix_model=_fix_model,
)
