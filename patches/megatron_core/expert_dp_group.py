"""Reduce experts over the expert-data-parallel group whenever ETP differs from TP.

Megatron does so only if EP > 1. At EP=1 and ETP=1, every TP rank holds all the experts and sends
its own tokens through them, so each keeps a part of the gradient and the replicas drift.

That is any TP > 1 on ms-swift's defaults. The patch reduces the experts and their adapters as
megatron-core 0.19 does. **This changes the optimizer's saved state**, so such a job cannot resume
the optimizer of an unpatched run.
"""

import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, Symptom, arguments

from ._experts import is_split_unlike_dense_layers, moe_layers
from ._fsdp import is_megatron_fsdp

_CHECKPOINTING, _OPTIMIZER = "megatron.core.dist_checkpointing", "megatron.core.optimizer.optimizer"
_LOADED = ("sharded_state_dict", "checkpoint_dir")
_MARK = "mcore_gradfix_moved_to_expert_group"


def _misplaced(layer: Any) -> list[Any]:
    if not is_split_unlike_dense_layers(layer.config):
        return []
    return [p for p in layer.experts.parameters() if getattr(p, "allreduce", True)]


def _move(parameters: list[Any]) -> None:
    for parameter in parameters:
        vars(parameter).update({"allreduce": False, _MARK: True})


def _on_layer_init(_: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Early, because some launchers lay the gradient buffers out before they wrap the model."""
    wrapped(layer, *args, **kwargs)
    _move(_misplaced(layer))


def _fix_model(context: Context, model: Any) -> None:
    """For adapters, and for layers that were built before `apply()`."""
    if is_megatron_fsdp(model):
        return  # it finds the experts by name
    layers = list(moe_layers(model))
    misplaced = [parameter for layer in layers for parameter in _misplaced(layer)]
    if too_late := [p for p in misplaced if p.requires_grad and hasattr(p, "main_grad")]:
        context.warn(
            f"apply() came too late for {len(too_late)} expert parameters, whose gradients are "
            "partial; call it before the model is wrapped in DDP"
        )
        return
    _move(misplaced)
    moved = (p for layer in layers for p in layer.experts.parameters() if hasattr(p, _MARK))
    context.changed_in(model, "of experts reduced over all their replicas (was partial)", moved)


def _on_load(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, *args, **kwargs)
    if context.changes and _is_chained(given["sharded_state_dict"].get("optimizer")):
        common = sys.modules[_CHECKPOINTING].load_common_state_dict(given["checkpoint_dir"])
        _refuse_unless_chained(context, common.get("optimizer"))
    return wrapped(*args, **kwargs)


def _on_load_optimizer(context: Context, wrapped: Any, optimizer: Any, state_dict: Any) -> Any:
    if context.changes and len(optimizer.chained_optimizers) > 1:
        _refuse_unless_chained(context, state_dict)
    return wrapped(optimizer, state_dict)


def _is_chained(state: Any) -> bool:
    """With the experts apart there are two optimizers, whose states are numbered."""
    return isinstance(state, list) or (isinstance(state, dict) and 0 in state)


def _refuse_unless_chained(context: Context, saved: Any) -> None:
    if saved and not _is_chained(saved):
        raise ValueError(
            f"this checkpoint's optimizer state was written without the patch {context.name}, so "
            "it holds the experts with the dense parameters, and their replicas had drifted. To "
            "resume from its weights with a new optimizer, pass --no_load_optim true. To go on "
            f"as before, with the fault, set MCORE_GRADFIX_SKIP={context.name} or "
            f"apply(skip={context.name!r})"
        )


PATCH = Patch(
    name="expert_dp_group",
    fault="Experts are reduced over the dense data-parallel group, and their replicas drift",
    trigger="MoE at EP=1 with ETP other than TP: any TP > 1 on ms-swift's defaults",
    symptom=Symptom(("replicas",), needs=("TP",), tensors=("*.experts.*",)),
    upstream=tuple(f"https://github.com/NVIDIA/Megatron-LM/issues/{n}" for n in (1628, 5916)),
    package="megatron-core",
    affected=Releases("0.16.0", "0.18.2"),
    hooks=(
        Hook("megatron.core.transformer.moe.moe_layer", "MoELayer.__init__", _on_layer_init),
        Hook(_CHECKPOINTING, "load", _on_load, optional=True, takes=_LOADED),
        Hook(
            _OPTIMIZER,
            "ChainedOptimizer.load_state_dict",
            _on_load_optimizer,
            optional=True,
            takes=("state_dict",),
        ),
    ),
    fix_model=_fix_model,
)
