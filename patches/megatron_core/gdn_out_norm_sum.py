"""Sum the gradient of gated delta net's `out_norm` over TP, with sequence parallelism off too.

All heads share that norm and TP splits the heads, so each rank's gradient is partial. Before
0.21 Megatron can sum a parameter only under SP, so its reduction is called a second time, on
these parameters alone and with SP on.
"""

import copy
import sys
import weakref
from types import SimpleNamespace
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, mentions
from mcore_gradfix.patching.models import REDUCTION, REDUCTION_MODULE
from mcore_gradfix.sync import ALWAYS_SUM_TAG, Sync, set_sync, sync_of

_norms: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _not_needed() -> str | None:
    if mentions(getattr(sys.modules[REDUCTION_MODULE], REDUCTION, None), ALWAYS_SUM_TAG):
        return "this release sums it whether SP is on or not"
    return None


def _per_head_norms(chunk: Any) -> list[Any]:
    if chunk not in _norms:
        _norms[chunk] = [
            module.out_norm
            for module in chunk.modules()
            if "out_norm" in module._modules and getattr(module, "tp_size", 1) > 1
        ]
    return _norms[chunk]


def _reduce(
    context: Context, wrapped: Any, model: list[Any], config: Any, *args: Any, **kwargs: Any
) -> None:
    views = []
    if not config.sequence_parallel and not _not_needed():
        views = [view for chunk in model if (view := _unreduced_part(context, chunk))]
    wrapped(model, config, *args, **kwargs)
    if views:
        with_sp = copy.copy(config)
        with_sp.sequence_parallel = True
        wrapped(views, with_sp, *args, **kwargs)
        context.announce()


def _unreduced_part(context: Context, chunk: Any) -> Any:
    partial = [
        parameter
        for norm in _per_head_norms(chunk)
        for parameter in norm.parameters()
        if parameter.requires_grad and sync_of(parameter, sequence_parallel=False) is Sync.NONE
    ]
    if not partial:
        return None
    for parameter in partial:
        set_sync(parameter, Sync.SUM)
    context.changed_in(chunk, "of out_norm summed over TP (was partial)", partial)
    named = [("out_norm", parameter) for parameter in partial]
    return SimpleNamespace(ddp_config=chunk.ddp_config, named_parameters=lambda: named)


PATCH = Patch(
    name="gdn_out_norm_sum",
    fault="Gated delta net's out_norm gets a partial gradient, and its replicas drift",
    trigger="Qwen3.5, Qwen3-Next and Qwen4-Exp with TP > 1 and sequence parallelism off",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    not_needed=_not_needed,
    hooks=(Hook(REDUCTION_MODULE, REDUCTION, _reduce),),
)
