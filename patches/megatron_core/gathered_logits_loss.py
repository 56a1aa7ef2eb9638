"""Give the vocabulary-parallel cross entropy a shard of the logits, even if they were gathered.

It takes each rank's logits for a shard, so it sees every token TP times.
"""

from typing import Any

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


def _loss(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    logits, group = arguments(wrapped, model, *args, **kwargs)["logits"], model.pg_collection.tp
    if logits.shape[-1] != getattr(model, "vocab_size", None) or group.size() == 1:
        return wrapped(model, *args, **kwargs)
    from megatron.core.tensor_parallel import scatter_to_tensor_model_parallel_region

    context.note("took the loss of gathered logits once (each token was there TP times)", log=True)
    shard = scatter_to_tensor_model_parallel_region(logits, group=group)
    return call_with(wrapped, {"logits": shard}, model, *args, **kwargs)


PATCH = Patch(
    name="gathered_logits_loss",
    fault="The loss takes gathered logits for one rank's shard of them",
    trigger="A model with labels and TP > 1, with parallel_output off or runtime_gather_output on",
    symptom=Symptom(("direction",), needs=("TP",), tensors=("output_layer.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    hooks=(
        Hook(
            "megatron.core.models.common.language_module.language_module",
            "LanguageModule.compute_language_model_loss",
            _loss,
            takes=("labels", "logits"),
        ),
    ),
)
