"""Update both copies of the embedding in the same way, where MTP has a pipeline stage's own.

Megatron marks embeddings, to give them to Adam in place of Muon and to give them `decoupled_lr`.
It leaves the MTP stage's copy unmarked, so the two copies get the same gradient and drift apart.

With Adam alone, checkpoints resume as before. With Muon, a job without the patch hangs when it saves
its optimizer in Megatron's distributed format. If yours saved in another format, resume it with
`--no_load_optim`, since that copy now has Adam's state.
"""

from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, Unsupported, mentions, target

_MODULE = "megatron.core.models.common.language_module.language_module"
_METHOD = "LanguageModule.setup_embeddings_and_output_layer"
_MARK = "is_embedding_or_output_parameter"


def _probe() -> None:
    if not mentions(target(_MODULE, _METHOD), _MARK):
        raise Unsupported(f"{_METHOD} is not known to set {_MARK}")


def _set_up(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(model, *args, **kwargs)
    if getattr(model, "mtp_process", False) and "embedding" in model._modules:
        weight = model.embedding.word_embeddings.weight
        if not getattr(weight, _MARK, False):
            setattr(weight, _MARK, True)
            context.changed("of the MTP stage updated as the first stage's embedding is", 1)


PATCH = Patch(
    name="mtp_embedding_optimizer",
    fault="The MTP stage's copy of the embedding is updated in another way, and drifts",
    trigger="Multi-token prediction with PP > 1, and Muon or decoupled_lr",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/4641",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.17.1"),
    acts_on_sound_jobs=True,
    probe=_probe,
    hooks=(Hook(_MODULE, _METHOD, _set_up),),
)
