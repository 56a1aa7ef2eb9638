"""Hand each Megatron model to the patches, whole, before its gradients are reduced.

A layer's constructor is too early for that: the right reduction for a parameter depends on the
layers around it, and adapters and their copies come later.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .. import sync
from .context import Context
from .declaration import Hook, Patch, Unsupported
from .introspection import live_instances, mentions, target
from .releases import EVERY_MEGATRON, OLDEST_MEGATRON

_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"
# The base of DDP and of both FSDP wrappers. MindSpeed replaces none of it.
WRAPPER_MODULE, WRAPPER = "megatron.core.distributed.data_parallel_base", "_BaseDataParallel"
# Launchers import `finalize_model_grads` by name before we run, so its helper is wrapped instead.
REDUCTION_MODULE = "megatron.core.distributed.finalize_model_grads"
REDUCTION = "_allreduce_non_tensor_model_parallel_grads"
# The last helper that it calls, before it divides by the number of tokens.
AFTER_REDUCTIONS = "reset_model_temporary_tensors"

_stepped: weakref.WeakSet[Any] = weakref.WeakSet()


def revisit_models() -> None:
    """Have every model looked at again on its next step, because layers or patches were added."""
    _stepped.clear()


def existing_models() -> list[Any]:
    wrapper = target(WRAPPER_MODULE, WRAPPER)
    return live_instances(wrapper) if isinstance(wrapper, type) else []


def unwrapped(model: Any) -> Any:
    """Without the wrappers for data parallelism and precision, which users do not name."""
    while list(model._modules) == ["module"] and not model._parameters:
        model = model.module
    return model


def are_whole_chunks(model: list[Any]) -> bool:
    """False in a second call of the reduction, which gets views of a few parameters."""
    return bool(model) and hasattr(model[0], "_modules")


def service(name: str, **fields: Any) -> Patch:
    """Hooks on megatron-core that are installed as a patch is, but mend no fault of their own."""
    return Patch(
        name=name,
        fault="",
        trigger="",
        upstream=(),
        package="megatron-core",
        affected=EVERY_MEGATRON,
        oldest=OLDEST_MEGATRON,
        **fields,
    )


def model_watch(
    before_building: Callable[[], None],
    when_wrapped: Callable[[Any], None],
    before_first_reduction: Callable[[Any], None],
    announce: Callable[[], None],
) -> Patch:
    """Hooks that call these at each stage of a model's life."""

    def on_build(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> None:
        before_building()
        wrapped(*args, **kwargs)

    def on_wrap(_: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        wrapped(model, *args, **kwargs)
        when_wrapped(model)

    def on_reduce(_: Context, wrapped: Any, model: list[Any], *args: Any, **kwargs: Any) -> Any:
        new_chunks = [chunk for chunk in model if chunk not in _stepped]
        if are_whole_chunks(new_chunks):
            for chunk in new_chunks:
                before_first_reduction(chunk)
                _stepped.add(chunk)
            announce()  # only now are all the pipeline chunks counted
        return wrapped(model, *args, **kwargs)

    return service(
        "all patches",
        probe=_probe,
        hooks=(
            Hook(_LANGUAGE_MODULE, "LanguageModule.__init__", on_build, optional=True),
            Hook(WRAPPER_MODULE, f"{WRAPPER}.__init__", on_wrap),
            Hook(REDUCTION_MODULE, REDUCTION, on_reduce, takes=("model", "config")),
        ),
    )


def _probe() -> None:
    if not mentions(getattr(sys.modules[REDUCTION_MODULE], REDUCTION, None), *sync.TAGS):
        raise Unsupported(f"{REDUCTION_MODULE}.{REDUCTION} is not known to read {sync.TAGS}")
