"""Keep the gradient of MTP's lookup in a tied embedding, where MTP has a pipeline stage's own.

That copy is the output layer's weight too, whose fused kernel adds to `main_grad` by itself. DDP
then drops what autograd has for the weight, unless it is marked. Megatron marks it only without PP.
From 0.20 on, the lookup adds to `main_grad` too, so only a job in `deterministic_mode` is hit.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    live_instances,
    target,
)

_MODULE = "megatron.core.models.common.language_module.language_module"
_MARK = "zero_out_wgrad"


def _set_up(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(model, *args, **kwargs)
    _mark(context, model)


def _mark(context: Context, model: Any) -> None:
    flags = ("mtp_process", "post_process", "share_embeddings_and_output_weights")
    if all(getattr(model, name, False) for name in flags) and "embedding" in model._modules:
        lookup = model.embedding.word_embeddings
        is_lost = model.config.gradient_accumulation_fusion and (
            not hasattr(lookup, "_fuse_wgrad_accumulation") or lookup.deterministic_mode
        )
        if is_lost and not getattr(lookup.weight, _MARK, False):
            setattr(lookup.weight, _MARK, True)
            context.changed("of the MTP stage given the gradient of its lookup", 1)


def _catch_up(context: Context) -> None:
    for model in live_instances(target(_MODULE, "LanguageModule")):
        _mark(context, model)


PATCH = Patch(
    name="mtp_tied_lookup",
    fault="A tied embedding loses the gradient of MTP's lookup",
    trigger="Multi-token prediction with tied embeddings, PP > 1 and gradient_accumulation_fusion",
    harm=Harm.SMALL_PART_LOST,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.19.2"),
    idempotent=True,
    hooks=(
        Hook(_MODULE, "LanguageModule.setup_embeddings_and_output_layer", _set_up, takes=("self",)),
    ),
    symptom=Symptom(("direction",), ("PP", "MTP"), ("*word_embeddings*",)),
    catch_up=_catch_up,
)
