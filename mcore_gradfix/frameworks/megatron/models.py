"""Hand each Megatron model to the patches, whole, before its gradients are reduced.

A layer's constructor is too early for that: the right reduction for a parameter depends on the
layers around it, and adapters and their copies come later.
"""

import sys
from collections import Counter
from typing import Any

from ...patching import declaration
from ...patching.context import Context
from ...patching.declaration import Hook, Patch
from ...patching.framework import Lifecycle
from . import sync
from .folding import averages_in_the_sum
from .reduction import REDUCTION as REDUCTION
from .reduction import REDUCTION_MODULE as REDUCTION_MODULE
from .reduction import heeds_the_tags
from .releases import OLDEST_MEGATRON

_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"
# The base of DDP and of both FSDP wrappers. MindSpeed replaces none of it.
WRAPPER_MODULE, WRAPPER = "megatron.core.distributed.data_parallel_base", "_BaseDataParallel"
# The last helper that `finalize_model_grads` calls, before it divides by the number of tokens.
AFTER_REDUCTIONS = "reset_model_temporary_tensors"

_passes: Counter[tuple[int, int]] = Counter()


def is_accumulating() -> bool:
    """Whether this step has come to a second micro-batch."""
    return any(count > 1 for count in _passes.values())


def unwrapped(model: Any) -> Any:
    """Without the wrappers for data parallelism and precision, which users do not name."""
    while list(model._modules) == ["module"] and not model._parameters:
        model = model.module
    return model


def are_whole_chunks(model: list[Any]) -> bool:
    """False in a second call of the reduction, which gets views of a few parameters."""
    return bool(model) and hasattr(model[0], "_modules")


def service(name: str, **fields: Any) -> Patch:
    return declaration.service(
        name, "megatron-core", oldest=OLDEST_MEGATRON, framework="megatron", **fields
    )


def groups(model: Any) -> dict[str, Any]:
    """FSDP's wrappers do not keep theirs, but the config tells if there is no TP at all."""
    from torch.distributed import ProcessGroup

    found = {axis: vars(model).get(f"{axis}_group") for axis in ("tp", "dp_cp", "pp")}
    if found["tp"] is None and getattr(model.config, "tensor_model_parallel_size", 1) == 1:
        del found["tp"]
    return {
        axis: group if isinstance(group, ProcessGroup) else None for axis, group in found.items()
    }


def _groups_of_one_stage(model: Any) -> list[Any]:
    """A later stage is still waiting for its input. None, if the stage's ranks are not known."""
    own = [group for axis, group in groups(model).items() if axis != "pp"]
    is_staged = getattr(model.config, "pipeline_model_parallel_size", 1) > 1
    return [] if is_staged and any(group is None for group in own) else own


def synchronize() -> None:
    sys.modules["torch"].cuda.synchronize()


def lifecycle(stages: Lifecycle) -> Patch:
    def on_build(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> None:
        stages.before_building()
        wrapped(*args, **kwargs)

    def on_wrap(_: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        wrapped(model, *args, **kwargs)
        stages.when_ready(model)

    def on_reduce(
        _: Context, wrapped: Any, model: list[Any], config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not are_whole_chunks(model):
            return wrapped(model, config, *args, **kwargs)
        _passes.clear()
        stages.in_step(model)
        with averages_in_the_sum(model, config, args[0] if args else kwargs.get("tp_group")):
            return wrapped(model, config, *args, **kwargs)

    def on_forward(_: Context, wrapped: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules["torch"].is_grad_enabled():
            _passes[id(stages), id(model)] += 1  # `record` has hooks of its own
            stages.before_forward(model, lambda: _groups_of_one_stage(model))
        return wrapped(model, *args, **kwargs)

    return service(
        "all patches",
        fix_model=_check_the_reduction,
        hooks=(
            Hook(_LANGUAGE_MODULE, "LanguageModule.__init__", on_build, optional=True),
            Hook(WRAPPER_MODULE, f"{WRAPPER}.__init__", on_wrap),
            Hook(WRAPPER_MODULE, f"{WRAPPER}.forward", on_forward),
            Hook(REDUCTION_MODULE, REDUCTION, on_reduce, takes=("model", "config")),
        ),
    )


def _check_the_reduction(context: Context, model: Any) -> None:
    """The patches set their tags all the same, since a fork most likely heeds them."""
    if getattr(model.config, "tensor_model_parallel_size", 1) > 1 and not heeds_the_tags():
        context.give_up(
            f"{REDUCTION} is not seen to heed the tags {' and '.join(sync.TAGS)}, so the faults "
            "that patches mend with those may be there"
        )
