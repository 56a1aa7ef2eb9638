"""Update both copies of the embedding in the same way, where MTP has a pipeline stage's own.

Megatron marks embeddings, to give them to Adam in place of Muon and to give them `decoupled_lr`.
It leaves the MTP stage's copy unmarked, so the two copies get the same gradient and drift apart.

With Adam alone, checkpoints resume as before. With Muon, a job without the patch hangs when it
saves its optimizer in Megatron's distributed format. One that saved in another format is refused
as it loads, since that copy now has Adam's state.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.checkpoints import how_to_load_weights_alone
from mcore_gradfix.frameworks.megatron.optimizers import OPTIMIZER_MODULE
from mcore_gradfix.patching import (
    Context,
    GradfixError,
    Harm,
    Hook,
    Patch,
    Releases,
    live_instances,
    target,
)

_MODULE = "megatron.core.models.common.language_module.language_module"
_METHOD = "LanguageModule.setup_embeddings_and_output_layer"
_MARK = "is_embedding_or_output_parameter"


def _set_up(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(model, *args, **kwargs)
    _mark(context, model)


def _mark(context: Context, model: Any) -> Any:
    """Gives the copy, if it had no mark."""
    if not getattr(model, "mtp_process", False) or "embedding" not in model._modules:
        return None
    if getattr(weight := model.embedding.word_embeddings.weight, _MARK, False):
        return None
    setattr(weight, _MARK, True)
    context.changed("of the MTP stage updated as the first stage's embedding is", 1)
    return weight


def _catch_up(context: Context) -> None:
    marked = [_mark(context, each) for each in live_instances(target(_MODULE, "LanguageModule"))]
    copies = {each for weight in marked for each in (weight, getattr(weight, "main_param", None))}
    kind = target(OPTIMIZER_MODULE, "MegatronOptimizer")
    for optimizer in live_instances(kind) if kind and copies - {None} else ():
        inner = vars(optimizer).get("optimizer")  # a chain has none of its own
        held = (each for group in getattr(inner, "param_groups", ()) for each in group["params"])
        if not copies.isdisjoint(held) and (_is_muon(inner) or optimizer.config.decoupled_lr):
            what = "the MTP stage's copy of the embedding is updated in another way than the first"
            context.too_late(what, before="the optimizer is built")


def _is_muon(optimizer: Any) -> bool:
    return "muon" in type(optimizer).__name__.lower()


def _load(context: Context, wrapped: Any, chain: Any, state_dict: Any) -> Any:
    """Muon's saved groups have one parameter more than they now do."""
    pairs = zip(chain.chained_optimizers, state_dict, strict=False)
    for optimizer, saved in pairs if context.changes and isinstance(state_dict, list) else ():
        if _is_muon(inner := vars(optimizer).get("optimizer")) and _count(
            saved.get("optimizer", saved)["param_groups"]
        ) == 1 + _count(getattr(inner, "param_groups", ())):
            raise GradfixError(
                f"{context.name}: this checkpoint has Muon's state for the MTP stage's copy of the "
                "embedding, which Adam now updates, and that copy had drifted from the first. To "
                f"resume from its weights with a new optimizer, {how_to_load_weights_alone()}. To "
                f"go on with the fault, use apply(skip={context.name!r}) or "
                f"MCORE_GRADFIX_SKIP={context.name}"
            )
    return wrapped(chain, state_dict)


def _count(groups: Any) -> int:
    return sum(len(group["params"]) for group in groups)


PATCH = Patch(
    name="mtp_embedding_optimizer",
    fault="The MTP stage's copy of the embedding is updated in another way, and drifts",
    trigger="Multi-token prediction with PP > 1, and Muon or decoupled_lr",
    harm=Harm.DRIFT,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/4641",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.17.1"),
    acts_on_sound_jobs=True,
    idempotent=True,
    hooks=(
        Hook(_MODULE, _METHOD, _set_up),
        Hook(
            OPTIMIZER_MODULE,
            "ChainedOptimizer.load_state_dict",
            _load,
            optional=True,
            takes=("state_dict",),
        ),
    ),
    catch_up=_catch_up,
)
