"""Tie the embedding to the pipeline stage that holds the MTP layers, when that is not the last.

By default Megatron ties the first stage to the last. The MTP stage's copy then starts from zero and
is trained apart, and an untied output layer is summed with the embedding in its place. In
Megatron-Bridge's own trainer, the patch names the right stages as the groups are made. A trainer
that makes its own groups, such as verl's, is stopped.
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

from ._adapters import PACKAGE, PULLS

_RANKS = "get_embedding_ranks"


def _initialize(context: Context, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.transformer.multi_token_prediction import get_mtp_ranks

    given = arguments(wrapped, *args, **kwargs)
    model = given["model_config"]
    config = getattr(model, "transformer", model)
    if given.get(_RANKS) is not None or not getattr(config, "mtp_standalone", False):
        return wrapped(*args, **kwargs)

    def embedding_ranks(stages: list[int], *_: Any) -> list[int]:
        last = stages[-1:] if model.share_embeddings_and_output_weights else []
        return sorted({stages[0], *get_mtp_ranks(stages, config), *last})

    context.note("tied the embedding to the MTP stage (was to the last)", log=True)
    return call_with(wrapped, {_RANKS: embedding_ranks}, *args, **kwargs)


def _fix_model(context: Context, model: Any) -> None:
    for module in model.modules():
        is_apart = getattr(module, "mtp_process", False) and not module.pre_process
        if is_apart and hasattr(module, "_is_in_embd_group") and not module._is_in_embd_group():
            context.stop(
                "the MTP stage is not in the embedding's process group, so its copy of the "
                "embedding is not the first stage's. Put the MTP layers on the last stage, or "
                f"give initialize_model_parallel a {_RANKS} that names their stage"
            )


PATCH = Patch(
    name="mtp_stage_embedding",
    fault="The MTP stage trains an embedding of its own, and the last stage is tied in its place",
    trigger="Megatron-Bridge with a pipeline layout that puts the MTP layers before the last stage",
    symptom=Symptom(("replicas", "direction"), needs=("PP", "MTP"), tensors=("*embedding*",)),
    harm=Harm.DRIFT,
    upstream=(f"{PULLS}/5380",),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.5.1"),
    idempotent=True,
    modules=("megatron.bridge",),
    hooks=(
        Hook(
            "megatron.bridge.training.initialize",
            "_initialize_distributed",
            _initialize,
            optional=True,
            takes=("model_config", _RANKS),
        ),
    ),
    fix_model=_fix_model,
)
