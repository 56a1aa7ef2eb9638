"""Give DoRA the norm of a weight's whole rows, and treat its magnitude as what it is under TP.

On a row-parallel layer, each rank divides by the norm of its own columns, and trains a magnitude of
its own on its own tokens. Here the norm is taken over all ranks, and that magnitude is a replica
that follows the rule of `lora_tp_sync`. On a column-parallel layer the magnitude is a shard, which
the gradient norm then counts on every rank.

A magnitude that was trained without the patch at TP > 1 is about the square root of TP too small
for the whole norm, on one rank too. Each rank had its own, and one was saved, so it cannot be
converted: a job that loads one is stopped.

The patch adds an all-reduce of one number for each output row. Megatron-Bridge itself fails with
DoRA on grouped experts, on MLA with packed batches, and before 0.8 on a replicated layer.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.megatron.adapters import Needs, on_sharded_base, retag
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
    require_as_measured,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from ._adapters import (
    PACKAGE,
    PEFT,
    adapted,
    has_sharded_factors,
    is_first_time,
    is_on_replicated_base,
)

_MODULE, _NORM = f"{PEFT}.dora_layers", "DoRALinear._get_weight_norm"
_just_loaded: weakref.WeakSet[Any] = weakref.WeakSet()


@trial_of(_MODULE, _NORM)
def _takes_own_columns_alone(weight_norm: Any) -> bool:
    """Each of two ranks has a row of (3, 4), and an adapter that adds nothing."""
    import torch

    collectives = {"all_reduce": lambda tensor, *_, **__: tensor.mul_(2)}
    with Trial(_NORM, collectives, gather_from_tensor_model_parallel_region=torch.clone) as trial:
        first, second = Blank(weight=torch.zeros(1, 2)), Blank(weight=torch.zeros(1, 1))
        layer = trial.instance(
            target(_MODULE, "DoRALinear"),
            adapter=Blank(input_is_parallel=True, linear_in=first, linear_out=second),
            to_wrap=Blank(weight=torch.tensor([[3.0, 4.0]])),
            scaling=1.0,
        )
        squared = round(float(trial.copy(weight_norm)(layer)) ** 2)
    if squared not in (25, 50):
        raise Unsupported(f"{_NORM} gives a norm that we do not know")
    return squared == 25


def _examine() -> Examination:
    require_as_measured(_MODULE, {"DoRALinear.forward": "caeaef8c50"})
    if _takes_own_columns_alone():
        return faulty("the norm is that of one rank's columns")
    return faulty("only their tags reduce the magnitudes' gradients over TP")


def _weight_norm(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    norm, adapter = wrapped(layer, *args, **kwargs), layer.adapter
    if not adapter.input_is_parallel or not _takes_own_columns_alone():
        return norm
    group = adapter.linear_in.tp_group
    if group.size() == 1:
        return norm
    if is_first_time(adapter, "whole rows"):
        context.changed("of DoRA's magnitude held against whole rows (was one rank's columns)", 1)
        layer.register_load_state_dict_post_hook(lambda loaded, _: _just_loaded.add(loaded))
    squared = norm.float().square()
    torch.distributed.all_reduce(squared, group=group)
    whole = squared.sqrt()
    if layer in _just_loaded:
        _just_loaded.remove(layer)
        _stop_if_of_one_ranks_columns(context, adapter.weight_magnitude, whole, group.size())
    return whole.to(norm.dtype)


def _stop_if_of_one_ranks_columns(context: Context, magnitude: Any, norm: Any, ranks: int) -> None:
    """Not as it loads: verl loads the base weights only afterwards."""
    if magnitude.detach().float().norm() * ranks**0.25 < norm.norm():
        context.stop(
            "this DoRA adapter was trained without the patch at TP > 1, by the size of its "
            "magnitudes, so its row-parallel layers would give smaller outputs than they did. "
            "Start a new adapter"
        )


def _fix_model(context: Context, model: Any) -> None:
    from megatron.core.utils import get_model_config

    retag(context, _needs(context, model), get_model_config(model))


def _needs(context: Context, model: Any) -> Needs:
    for _, adapter in adapted(model):
        magnitude = adapter._parameters.get("weight_magnitude")
        if magnitude is None or not has_sharded_factors(adapter) or is_on_replicated_base(adapter):
            continue
        config = adapter.config
        is_split_otherwise = config.expert_tensor_parallel_size != config.tensor_model_parallel_size
        if is_split_otherwise and ".local_experts." in adapter.base_linear_name:
            context.stop("DoRA shards an expert's adapter over TP, which is wrong. Set ETP = TP")
        elif adapter.input_is_parallel:
            yield from on_sharded_base([magnitude], config.sequence_parallel)
        elif not getattr(magnitude, "tensor_model_parallel", False):
            vars(magnitude).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
            context.changed("counted in the gradient norm on every rank, not on one", 1)


PATCH = Patch(
    name="dora_tp",
    fault="DoRA divides by the norm of one rank's columns, and its magnitudes drift apart",
    trigger="Megatron-Bridge's DoRA with TP > 1",
    symptom=Symptom(("direction", "replicas"), needs=("TP",), tensors=("*.weight_magnitude",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(Hook(_MODULE, _NORM, _weight_norm),),
    fix_model=_fix_model,
)
