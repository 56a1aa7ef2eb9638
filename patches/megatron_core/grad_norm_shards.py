"""Make the gradient norm count each element once, whatever the layout.

The norm takes a parameter from every TP rank if it has `tensor_model_parallel`, and otherwise
from TP rank 0. That tag is missing on some shards and set on some replicas. A wrong norm changes
clipping for every parameter.

The patch sets the tag from the kind of layer. Without it:

- On megatron-core 0.16, replicated linear layers and their LoRA factors count TP times.
- Through 0.17, only the first shard counts of mcore-bridge's embeddings and native linear layers.
- Through 0.18, only the first TP rank's experts count.
- Through 0.20, only the first shard of a learnable `softmax_offset` counts.
"""

import sys
from collections.abc import Iterator
from typing import Any

from mcore_gradfix.frameworks.megatron.optimizers import copy_tag_to_optimizers
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    defined,
    faulty,
    parameter_names,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Trial, trial_of

from ._experts import moe_layers
from ._fsdp import is_megatron_fsdp

_LAYERS = "megatron.core.tensor_parallel.layers"
_IS_COUNTED = "param_is_not_tensor_parallel_duplicate"
_TAG = "tensor_model_parallel"

Splits = Iterator[tuple[Any, int | None]]
"""Parameters, each with the dimension that ranks split, or `None` for a replica."""


@trial_of(_LAYERS, _IS_COUNTED)
def _examine(is_counted: Any) -> Examination:
    """Which tags are wrong is seen on each model."""
    import torch

    with Trial(_IS_COUNTED, get_tensor_model_parallel_rank=lambda: 1) as trial:
        shard, replica = torch.ones(1), torch.ones(1)
        setattr(shard, _TAG, True)
        if trial.copy(is_counted)(shard) and not trial.copy(is_counted)(replica):
            return faulty(f"the norm leaves out any shard that lacks {_TAG}")
    return unknown(f"{_LAYERS}.{_IS_COUNTED} is not known to read {_TAG}")


def _fix_model(context: Context, model: Any) -> None:
    from megatron.core.utils import get_model_config

    tp = get_model_config(model).tensor_model_parallel_size
    if tp == 1:
        return
    retagged, shards = set(), _optimizers_shards(model)
    for held, dim in _splits(model):
        parameter: Any = shards.get(held, held)
        if parameter.requires_grad and getattr(parameter, _TAG, False) != (dim is not None):
            _tag(parameter, dim)
            retagged.add(parameter)
            counted = f"once, not {tp} times" if dim is None else "on every rank, not on one"
            context.changed(f"counted in the gradient norm {counted}", 1)
    copy_tag_to_optimizers(retagged, _TAG)


def _optimizers_shards(model: Any) -> dict[Any, Any]:
    """Megatron-FSDP places a tensor by its own tag, and takes the norm by that of a copy."""
    if not is_megatron_fsdp(model):
        return {}
    named = model.module.param_and_grad_buffer.optimizer_named_parameters
    return {shard.orig_param: shard for _, shard in named}


def _tag(parameter: Any, dim: int | None) -> None:
    setattr(parameter, _TAG, dim is not None)
    if dim is not None:
        vars(parameter).update(partition_dim=dim)
        vars(parameter).setdefault("partition_stride", 1)


def _splits(model: Any) -> Splits:
    of_experts = set()
    for layer in moe_layers(model):
        of_experts.update(layer.experts.modules())
        yield from _expert_splits(layer)
    judged = set()
    for module in model.modules():
        if module not in of_experts:
            # An adapter comes before its factors, and knows better than their class.
            for parameter, dim in _dense_splits(module):
                if parameter is not None and parameter not in judged:
                    judged.add(parameter)
                    yield parameter, dim


def _dense_splits(module: Any) -> Splits:
    layers = sys.modules[_LAYERS]
    if isinstance(module, layers.VocabParallelEmbedding | layers.ColumnParallelLinear):
        if _spans_ranks(module):
            yield module.weight, 0
    elif isinstance(module, layers.RowParallelLinear):
        if _spans_ranks(module):
            yield module.weight, 1
    elif _is_duplicated_linear(module._modules.get("base_layer", module)):
        yield from ((parameter, None) for parameter in module.parameters())
    elif "softmax_offset" in module._parameters:
        yield module.softmax_offset, 0  # one for each local head


def _spans_ranks(layer: Any) -> bool:
    group = getattr(layer, "tp_group", None)
    return group is None or group.size() > 1


def _is_duplicated_linear(module: Any) -> bool:
    """Transformer Engine tags every linear's weight as a shard, even on a group of one."""
    linear = target("megatron.core.extensions.transformer_engine", "TELinear")
    is_linear = isinstance(linear, type) and isinstance(module, linear)
    return is_linear and (
        module.parallel_mode == "duplicated" or getattr(module, "tp_size", 0) == 1
    )


def _expert_splits(layer: Any) -> Splits:
    """Ranks that differ in TP rank hold other experts, other shards, or other optimizer shards."""
    if "expert_tp_group" in parameter_names(defined(_LAYERS, _IS_COUNTED)):
        return  # it counts by expert rank
    config = layer.config
    like_dense = config.expert_tensor_parallel_size == config.tensor_model_parallel_size
    for name, parameter in layer.experts.named_parameters():
        is_row = "linear_fc2" in name or name == "weight2"
        is_replica = is_row and "bias" in name and config.expert_tensor_parallel_size > 1
        if not is_replica and (like_dense or not getattr(parameter, "allreduce", True)):
            yield parameter, int(is_row and parameter.dim() > 1)


PATCH = Patch(
    name="grad_norm_shards",
    fault="The gradient norm leaves out shards of embeddings, experts and attention sinks, and "
    "counts duplicated linears TP times",
    trigger="TP > 1, through mcore-bridge or with LoRA, MLA or MoE",
    symptom=Symptom(("norm",), needs=("TP",)),
    harm=Harm.WRONG_NORM,
    upstream=tuple(f"https://github.com/NVIDIA/Megatron-LM/issues/{n}" for n in (5916, 7530)),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    modules=(_LAYERS,),
    examine=_examine,
    fix_model=_fix_model,
    after=("expert_dp_group",),
)
