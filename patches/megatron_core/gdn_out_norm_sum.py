"""Sum the gradient of gated delta net's `out_norm` over TP, with sequence parallelism off too.

All heads share that norm and TP splits the heads, so each rank's gradient is partial. Before
0.21 Megatron can sum a parameter only under SP.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.megatron.models import REDUCTION, REDUCTION_MODULE
from mcore_gradfix.frameworks.megatron.summing import megatron_sums_without_sp, sum_over_tp
from mcore_gradfix.frameworks.megatron.sync import Sync, is_pinned, set_sync, sync_of
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom, Unsupported

_norms: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _not_needed() -> str | None:
    if (sums := megatron_sums_without_sp()) is None:
        raise Unsupported(f"{REDUCTION} is not code that we know")
    return "this release sums it whether SP is on or not" if sums else None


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
    wrapped(model, config, *args, **kwargs)
    if config.sequence_parallel:
        return
    partial = {chunk: _unreduced(context, chunk) for chunk in model}
    sum_over_tp(wrapped, partial, config, *args, **kwargs)
    context.announce()


def _unreduced(context: Context, chunk: Any) -> list[Any]:
    partial = [
        parameter
        for norm in _per_head_norms(chunk)
        for parameter in norm.parameters()
        if parameter.requires_grad
        and sync_of(parameter, sequence_parallel=False) is Sync.NONE
        and not is_pinned(parameter)
    ]
    for parameter in partial:
        set_sync(parameter, Sync.SUM)
    if partial:
        context.changed_in(chunk, "of out_norm summed over TP (was partial)", partial)
    return partial


PATCH = Patch(
    name="gdn_out_norm_sum",
    fault="Gated delta net's out_norm gets a partial gradient, and its replicas drift",
    trigger="Qwen3.5, Qwen3-Next and Qwen4-Exp with TP > 1 and sequence parallelism off",
    symptom=Symptom(("replicas",), needs=("TP",), tensors=("*.out_norm.*",)),
    harm=Harm.DRIFT,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    not_needed=_not_needed,
    hooks=(Hook(REDUCTION_MODULE, REDUCTION, _reduce, takes=("model", "config")),),
)
