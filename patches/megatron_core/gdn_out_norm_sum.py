"""Sum the gradient of gated delta net's `out_norm` over TP, with sequence parallelism off too.

All heads share that norm and TP splits the heads, so each rank's gradient is partial. Before
0.21 Megatron can sum a parameter only under SP.
"""

import functools
import weakref
from typing import Any

from mcore_gradfix.frameworks.megatron.models import REDUCTION, REDUCTION_MODULE
from mcore_gradfix.frameworks.megatron.summing import megatron_sums_without_sp, sum_over_tp
from mcore_gradfix.frameworks.megatron.sync import Sync, is_pinned, set_sync, sync_of
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_norms: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _examine() -> Examination:
    if (sums := megatron_sums_without_sp()) is None:
        return unknown(f"{REDUCTION} is not code that we know")
    if sums or _is_summed_by_its_name():
        return fixed("this release sums it whether SP is on or not")
    return faulty("without SP, Megatron sums it neither by a tag nor by its name")


@trial_of(REDUCTION_MODULE, REDUCTION)
def _is_summed_by_its_name(reduction: Any) -> bool:
    import torch

    pair = Blank(size=lambda: 2)
    collectives = {"all_reduce": lambda tensor, **_: tensor.mul_(2)}
    with Trial(
        REDUCTION, collectives, get_tensor_model_parallel_group_if_none=lambda _: pair
    ) as trial:
        weight = torch.ones(1, requires_grad=True)
        vars(weight).update(main_grad=(grad := torch.ones(1)))
        named = [("decoder.layers.0.self_attention.out_norm.weight", weight)]
        chunk = Blank(ddp_config=Blank(), named_parameters=lambda: named)
        config = Blank(experimental_attention_variant="gated_delta_net")
        trial.copy(reduction)([chunk], config, pair)
        return bool(grad == 2)


def _per_head_norms(context: Context, chunk: Any) -> list[Any]:
    if chunk not in _norms:
        layers = [
            module
            for module in chunk.modules()
            if "out_norm" in module._modules and getattr(module, "tp_size", 1) > 1
        ]
        _norms[chunk] = [
            layer.out_norm for layer in layers if _only_calls_its_norm(layer.__class__)
        ]
        if len(_norms[chunk]) < len(layers):
            context.give_up("out_norm's gradient may be partial here: use sequence parallelism")
    return _norms[chunk]


@functools.cache
def _only_calls_its_norm(kind: type) -> bool:
    """To sum the gradient in autograd it would need the weight, and this norm has none."""
    import torch

    def same(tensor: Any) -> Any:
        return tensor

    try:
        with Trial(kind.__name__) as trial:
            layer = trial.instance(kind, config=Blank(), out_norm=same, act_fn=same)
            layer._apply_gated_norm(torch.ones(1, 1), torch.ones(1, 1))
    except Unsupported:
        return False
    return True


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
        for norm in _per_head_norms(context, chunk)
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
    examine=_examine,
    hooks=(Hook(REDUCTION_MODULE, REDUCTION, _reduce, takes=("model", "config")),),
)
