"""Train a tied embedding on all the pipeline stages that hold a copy of it, or on none.

Megatron sums the copies' gradients, and a stage whose copy is frozen leaves the other waiting in
that sum. PEFT's `modules_to_save` goes by name, and the last stage calls its copy `output_layer`.
On one rank the weight is the embedding's, so here the last stage does as the embedding does.

Copies that some other code froze unevenly are refused, in place of the hang.
"""

import contextlib
import itertools
import weakref
from typing import Any

from mcore_gradfix.frameworks.megatron.models import REDUCTION_MODULE
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    faulty,
    overridden,
    target,
    unknown,
)
from mcore_gradfix.patching.store import Store, StoreError
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"
_SUM = "_allreduce_word_embedding_grads"
_OUTPUT = "output_layer"

_numbers = itertools.count()
"""The stages that share an embedding wrap their models in the same order."""
_unchecked: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()
_published: weakref.WeakSet[Any] = weakref.WeakSet()


@trial_of(REDUCTION_MODULE, _SUM)
def _examine(reduction: Any) -> Examination:
    """What a fix will look like is open, so anything but the fault is unknown."""
    import torch

    joined: list[str] = []
    name = ""
    collectives = {
        "get_rank": lambda *_: 0,
        "get_process_group_ranks": lambda _: [0, 1],
        "all_reduce": lambda *_, **__: joined.append(name),
    }
    with Trial(
        _SUM,
        collectives,
        get_pg_size=lambda _: 2,
        is_pp_first_stage=lambda _: True,
        get_attr_wrapped_model=lambda model, *_, **__: model,
    ) as trial:
        trained = torch.ones(1, requires_grad=True)
        trained.grad = torch.ones(1)
        for name, weight in (("trained", trained), ("frozen", torch.ones(1))):  # noqa: B007
            chunk = Blank(
                ddp_config=Blank(),
                share_embeddings_and_output_weights=True,
                shared_embedding_or_output_weight=lambda weight=weight: weight,
            )
            trial.copy(reduction)([chunk], Blank(), Blank(), Blank())
    if joined != ["trained"]:
        return unknown(f"{_SUM} is not known to leave a frozen copy out")
    return faulty("a stage whose copy is frozen stays out of the sum")


def _holder(model: Any) -> tuple[str, Any] | None:
    """The language model in `model`, with its name, if it has a copy that another stage shares."""
    for name, module in model.named_modules():
        if isinstance(module, target(_LANGUAGE_MODULE, "LanguageModule") or ()):
            is_staged = module.config.pipeline_model_parallel_size > 1
            copies = (getattr(p, "shared_embedding", False) for p in module.parameters())
            return (name, module) if is_staged and any(copies) else None
    return None


def _inject_adapter(context: Context, wrapped: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, tuner, *args, **kwargs)
    config = tuner.peft_config[given["adapter_name"]]
    saved = getattr(config, "modules_to_save", None)
    if not saved or (found := _holder(given["model"])) is None:
        return wrapped(tuner, *args, **kwargs)
    name, model = found
    if "embedding" in model._modules or _OUTPUT not in model._modules:
        return wrapped(tuner, *args, **kwargs)  # its copy is called an embedding here too

    def is_saved(key: str) -> bool:
        return f"{name}.{key}".lstrip(".").endswith(tuple(saved))

    output = f"{name}.{_OUTPUT}".lstrip(".")
    is_trained = is_saved("embedding.word_embeddings") or is_saved("embedding")
    if is_trained == is_saved(_OUTPUT):
        return wrapped(tuner, *args, **kwargs)
    if is_trained:
        context.changed("of the last stage trained with the embedding tied to it (was a hang)", 1)
        changed = [*saved, output]
    else:
        context.note(
            f"{_OUTPUT} in modules_to_save trains nothing, as on one rank: its weight is the "
            "embedding's, so name word_embeddings (was a hang)",
            log=True,
        )
        changed = [each for each in saved if not output.endswith(each)]
    with overridden(config, "modules_to_save", changed):
        return wrapped(tuner, *args, **kwargs)


def _key(rank: int, number: int) -> str:
    return f"tied_copy_trains/{rank}/{number}"


def _publish(_: Context, wrapper: Any) -> None:
    import torch.distributed as dist

    if wrapper in _published:
        return
    _published.add(wrapper)
    if dist.is_initialized() and (found := _holder(wrapper)):
        trains, number = found[1].shared_embedding_or_output_weight().requires_grad, next(_numbers)
        with contextlib.suppress(StoreError):
            Store().write(_key(dist.get_rank(), number), trains)
            _unchecked[wrapper] = number, trains


def _on_sum(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    if _unchecked:
        given = arguments(wrapped, *args, **kwargs)
        for chunk in given["model"]:
            if chunk in _unchecked:
                _refuse_if_uneven(given.get("embd_group"), *_unchecked.pop(chunk))
    return wrapped(*args, **kwargs)


def _refuse_if_uneven(group: Any, number: int, trains: bool) -> None:
    """Every stage has wrapped its model by now, since a micro-batch has been through them all."""
    import torch.distributed as dist

    ranks = dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else ()
    with contextlib.suppress(StoreError):
        for rank in ranks:
            if Store().read(_key(rank, number)) == (not trains):
                trained, frozen = (dist.get_rank(), rank) if trains else (rank, dist.get_rank())
                raise ValueError(
                    f"the tied embedding is trained on rank {trained} and frozen on rank {frozen}, "
                    "so Megatron would wait for ever for its gradient. Freeze both copies or "
                    f"neither: the last pipeline stage calls its copy {_OUTPUT}.weight"
                )


PATCH = Patch(
    name="tied_embedding_stages",
    fault="A tied embedding is trained on one pipeline stage and frozen on another, and the "
    "job hangs",
    trigger="PP > 1 with tied embeddings, and LoRA with word_embeddings or output_layer in "
    "modules_to_save",
    harm=Harm.CRASH,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(
        Hook(REDUCTION_MODULE, _SUM, _on_sum, takes=("model", "embd_group")),
        Hook(
            "peft.tuners.tuners_utils",
            "BaseTuner.inject_adapter",
            _inject_adapter,
            optional=True,
            takes=("model", "adapter_name"),
        ),
    ),
    fix_model=_publish,
)
