"""Use a model's own TP group where Megatron takes the global one.

A model may be built with a `pg_collection` of its own. Its padding mask is still split over the
global TP group, and so are the activations that `distribute_saved_activations` keeps. Those are
then put together from other samples. The patch splits the mask over the model's group, and has
each rank keep its whole activations.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, overridden

_MODULE, _GLOBAL = "megatron.core.models.gpt.gpt_model", "_TENSOR_MODEL_PARALLEL_GROUP"


def _preprocess(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import parallel_state

    own, theirs = model.pg_collection.tp, getattr(parallel_state, _GLOBAL)
    if own is theirs or theirs is None or own is None or _ranks(own) == _ranks(theirs):
        return wrapped(model, *args, **kwargs)
    if model.config.distribute_saved_activations:
        model.config.distribute_saved_activations = False
        context.note("saved activations stay whole, since the model has its own TP group", log=True)
    if model.config.sequence_parallel and kwargs.get("padding_mask") is not None:
        context.note("the padding mask is split over the model's own TP group", log=True)
    with overridden(parallel_state, _GLOBAL, own):
        return wrapped(model, *args, **kwargs)


def _ranks(group: Any) -> list[int]:
    import torch

    return torch.distributed.get_process_group_ranks(group)


PATCH = Patch(
    name="own_tp_group",
    fault="Saved activations and the padding mask are split over another group than the model's",
    trigger="A GPT model whose `pg_collection` has another TP group than the global one",
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    idempotent=True,
    hooks=(Hook(_MODULE, "GPTModel._preprocess", _preprocess, takes=("input_ids",)),),
)
