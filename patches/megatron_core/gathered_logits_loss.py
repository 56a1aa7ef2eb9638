"""Give the vocabulary-parallel cross entropy a shard of the logits, even if they were gathered.

It takes each rank's logits for a shard, so it sees every token TP times.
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
    call_with,
    faulty,
    fixed,
    parameter_names,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_MODULE = "megatron.core.models.common.language_module.language_module"
_METHOD = "LanguageModule.compute_language_model_loss"


@trial_of(_MODULE, _METHOD)
def _examine(compute_loss: Any) -> Examination:
    """On two ranks, with a vocabulary of two words."""
    import torch

    # By any other, its callers might say that the logits are whole.
    if new := {*parameter_names(compute_loss)} - {"self", "labels", "logits", "return_argmax"}:
        return unknown(f"{_METHOD} takes {', '.join(sorted(new))}, which we do not know")
    widths = []

    def cross_entropy(logits: Any, labels: Any, *_: Any, **__: Any) -> Any:
        widths.append(logits.shape[-1])
        return labels

    def scatter(logits: Any, *_: Any, **__: Any) -> Any:
        return logits[..., :1]

    group = Blank(size=lambda: 2, rank=lambda: 0)
    stand_ins = {
        "vocab_parallel_cross_entropy": cross_entropy,
        "scatter_to_tensor_model_parallel_region": scatter,
    }
    with Trial(_METHOD, tensor_parallel=Blank(**stand_ins), **stand_ins) as trial:
        model = trial.instance(
            target(_MODULE, "LanguageModule"),
            config=Blank(tensor_model_parallel_size=2),
            pg_collection=Blank(tp=group),
            tp_group=group,
            vocab_size=2,
            parallel_output=False,
            vocab_parallel_cross_entropy=cross_entropy,
        )
        trial.copy(compute_loss)(model, torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1, 2))
    if widths == [2]:
        return faulty("it hands gathered logits on as a shard")
    if widths == [1]:
        return fixed("this release takes a shard of gathered logits")
    return unknown(f"{_METHOD} takes the loss of gathered logits in a way that we do not know")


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
    examine=_examine,
    hooks=(Hook(_MODULE, _METHOD, _loss, takes=("labels", "logits")),),
)
