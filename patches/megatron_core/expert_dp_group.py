"""Reduce experts over the expert-data-parallel group whenever ETP differs from TP.

Megatron does so only if EP > 1. At EP=1 and ETP=1, every TP rank holds all the experts and sends
its own tokens through them, so each keeps a part of the gradient and the replicas drift.

That is any TP > 1 on ms-swift's defaults. The patch reduces the experts and their adapters as
megatron-core 0.19 does. The experts then have an optimizer of their own. State that was saved
without the patch is converted as it loads, and every replica goes on from the first one's.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from mcore_gradfix.frameworks.megatron.checkpoints import how_to_load_weights_alone
from mcore_gradfix.frameworks.megatron.sync import Sync, reduction_of
from mcore_gradfix.patching import (
    Context,
    GradfixError,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
)

from . import _joint_state
from ._experts import is_split_unlike_dense_layers, moe_layers
from ._fsdp import is_megatron_fsdp

_CHECKPOINTING, _OPTIMIZER = "megatron.core.dist_checkpointing", "megatron.core.optimizer.optimizer"
_LOADED = ("sharded_state_dict", "checkpoint_dir")
_OURS = "mcore_gradfix_request"
_MARK = "mcore_gradfix_moved_to_expert_group"

_chunks: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
"""As they were built. Only the distributed optimizer knows its own."""
_latest: Callable[[], Any] = lambda: None  # noqa: E731


def _misplaced(layer: Any) -> list[Any]:
    if not is_split_unlike_dense_layers(layer.config):
        return []
    named = dict(layer.experts.named_parameters())
    if all(reduction_of(name, p, layer.config, True) is Sync.SUM for name, p in named.items()):
        return []  # the other way to mend it, with which the dense group is the right one
    return [p for p in named.values() if getattr(p, "allreduce", True)]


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
    _chunks[model] = None
    layers = list(moe_layers(model))
    misplaced = [parameter for layer in layers for parameter in _misplaced(layer)]
    if too_late := [p for p in misplaced if p.requires_grad and hasattr(p, "main_grad")]:
        what = f"{len(too_late)} expert parameters get partial gradients"
        context.too_late(what, before="the model is wrapped in DDP")
        return
    _move(misplaced)
    moved = (p for layer in layers for p in layer.experts.parameters() if hasattr(p, _MARK))
    context.changed_in(model, "of experts reduced over all their replicas (was partial)", moved)


def _chunks_of(chain: Any) -> list[Any]:
    stepped = {each for group in chain.param_groups for each in group["params"]}
    return chain.model_chunks or [
        chunk
        for chunk in _chunks
        if any(getattr(each, "main_param", each) in stepped for each in chunk.parameters())
    ]


def _on_chain(_: Context, wrapped: Any, chain: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(chain, *args, **kwargs)
    _joint_state.let_a_stub_be_saved(chain)


def _on_request(_: Context, wrapped: Any, chain: Any, *args: Any, **kwargs: Any) -> Any:
    """`load` is given this, and not the optimizer."""
    global _latest
    _latest = weakref.ref(chain)
    return wrapped(chain, *args, **kwargs)


def _is_joint(chain: Any, saved: Any) -> bool:
    """By what all ranks share, since some pipeline stages have no experts."""
    if not saved or not _joint_state.has_experts_apart(chain) or not (chunks := _chunks_of(chain)):
        return False
    config = chunks[0].config
    is_ours = config.expert_model_parallel_size == 1 and is_split_unlike_dense_layers(config)
    return is_ours and _joint_state.count_of(saved) == len(chain.chained_optimizers) - 1


def _on_load(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    given, chain = arguments(wrapped, *args, **kwargs), _latest()
    request, folder = given["sharded_state_dict"], given["checkpoint_dir"]
    if chain is None or not request.get("optimizer") or not _joint_state.has_experts_apart(chain):
        return wrapped(*args, **kwargs)
    common = sys.modules[_CHECKPOINTING].load_common_state_dict(folder).get("optimizer")
    if not _is_joint(chain, common):
        return wrapped(*args, **kwargs)

    def load(wanted: dict[Any, Any]) -> Any:
        """Several ranks read one replica, and none the others, which upstream would refuse."""
        return wrapped({_OURS: wanted}, folder, validate_access_integrity=False).get(_OURS, {})

    with _converting(context):
        state = _joint_state.from_distributed_checkpoint(chain, request["optimizer"], common, load)
    rest = {name: each for name, each in request.items() if name != "optimizer"}
    result = call_with(wrapped, {"sharded_state_dict": rest}, *args, **kwargs)
    (result[0] if isinstance(result, tuple) else result)["optimizer"] = state
    return result


def _on_load_optimizer(context: Context, wrapped: Any, chain: Any, state_dict: Any) -> Any:
    if not _is_joint(chain, state_dict):
        return wrapped(chain, state_dict)
    with _converting(context):
        result = wrapped(chain, _joint_state.from_state_dict(chain, _chunks_of(chain), state_dict))
        _joint_state.take_the_first_replica(chain, _chunks_of(chain))
    return result


@contextlib.contextmanager
def _converting(context: Context) -> Iterator[None]:
    try:
        yield
    except _joint_state.CannotConvert as why:
        raise GradfixError(
            f"{context.name}: this checkpoint's optimizer state holds the experts with the dense "
            f"parameters, and cannot be converted, since {why}. To resume from its weights with a "
            f"new optimizer, {how_to_load_weights_alone()}. To go on with the fault, use "
            f"apply(skip={context.name!r}) or MCORE_GRADFIX_SKIP={context.name}"
        ) from None
    context.note(
        "converted optimizer state that was saved without the patch. Each expert's replicas had "
        "drifted apart, and all go on from the first one's weights and moments",
        log=True,
    )


PATCH = Patch(
    name="expert_dp_group",
    fault="Experts are reduced over the dense data-parallel group, and their replicas drift",
    trigger="MoE at EP=1 with ETP other than TP: any TP > 1 on ms-swift's defaults",
    symptom=Symptom(("replicas",), needs=("TP",), tensors=("*.experts.*",)),
    harm=Harm.DRIFT,
    upstream=tuple(f"https://github.com/NVIDIA/Megatron-LM/issues/{n}" for n in (1628, 5916)),
    package="megatron-core",
    affected=Releases("0.16.0", "0.18.2"),
    idempotent=True,
    hooks=(
        Hook("megatron.core.transformer.moe.moe_layer", "MoELayer.__init__", _on_layer_init),
        Hook(_CHECKPOINTING, "load", _on_load, optional=True, takes=_LOADED),
        Hook(_OPTIMIZER, "ChainedOptimizer.__init__", _on_chain, optional=True),
        Hook(_OPTIMIZER, "ChainedOptimizer.sharded_state_dict", _on_request, optional=True),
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
