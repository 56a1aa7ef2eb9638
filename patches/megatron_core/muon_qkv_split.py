"""Have Muon orthogonalise Q, K and V apart, also where TP exceeds the query groups.

A rank then holds only a part of a group, so upstream orthogonalises the fused weight as one matrix,
which a job with less TP does not. The patch gathers the weight's momentum over TP first.

The `blockwise` mode depends on TP by design, and is left alone.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments, target

_MODULE = "megatron.core.optimizer.emerging_optimizers"
_SHARDED_FURTHER = (
    "Muon cannot take Q, K and V apart where TP exceeds the query groups and the weights are "
    "sharded beyond TP. Lower TP, or turn muon_split_qkv off"
)


def _build(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream passes these two tags on to the fp32 copies that the optimizer gets."""
    given = arguments(wrapped, *args, **kwargs)
    config = given["config"]
    splits = "muon" in config.optimizer and config.muon_split_qkv
    if splits and config.muon_tp_mode != "blockwise":
        for chunk in given["model_chunks"]:
            for weight in _cut_inside_a_group(chunk, shapes := _split_shapes(config, chunk)):
                if getattr(weight, "is_gtp_weight_remat", False):
                    context.stop(_SHARDED_FURTHER)
                    continue
                weight.is_qkv, weight.qkv_split_shapes = True, shapes
                context.changed("split into Q, K and V for Muon", 1)
    return wrapped(*args, **kwargs)


def _split_shapes(config: Any, chunk: Any) -> list[int]:
    per_head = [True] * getattr(config, "muon_split_qkv_per_head", False)
    return [*target(_MODULE, "_get_qkv_split_shapes")(chunk.config, *per_head)]


def _cut_inside_a_group(chunk: Any, shapes: list[int]) -> Iterator[Any]:
    tp, rows = chunk.config.tensor_model_parallel_size, sum(shapes)
    for name, weight in chunk.named_parameters():
        is_cut = len(weight) % rows and not len(weight) * tp % rows if weight.dim() else False
        if getattr(weight, "is_gtp_weight_remat", False):  # its rows are cut further
            is_cut = chunk.config.num_query_groups % tp
        if is_cut and name.endswith("linear_qkv.weight") and weight.requires_grad:
            yield weight


def _orthogonalize(
    context: Context, wrapped: Any, muon: Any, p: Any, grad: Any, **kwargs: Any
) -> Any:
    shapes = getattr(p, "qkv_split_shapes", None)
    if not (shapes and len(grad) % sum(shapes)) or getattr(p, "is_gtp_weight_remat", False):
        return wrapped(muon, p, grad, **kwargs)
    import torch

    group = muon.pg_collection.tp
    parts = grad.new_empty((group.size(), *grad.shape))
    torch.distributed.all_gather([*parts], grad.contiguous(), group=group)
    unsharded = SimpleNamespace(is_qkv=True, qkv_split_shapes=shapes, partition_dim=-1)
    whole = wrapped(muon, unsharded, parts.flatten(0, 1), **kwargs)
    return whole.chunk(group.size())[group.rank()]


PATCH = Patch(
    name="muon_qkv_split",
    fault="Muon orthogonalises the fused QKV weight as one matrix, so the update depends on TP",
    trigger="Muon with more TP ranks than query groups",
    harm=Harm.WRONG_UPDATE,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/6326",),
    package="megatron-core",
    affected=Releases("0.19.0", "0.21.0"),
    idempotent=True,
    hooks=(
        Hook(
            "megatron.core.optimizer",
            "_get_megatron_emerging_optimizer",
            _build,
            takes=("config", "model_chunks"),
        ),
        Hook(_MODULE, "TensorParallelMuon.orthogonalize", _orthogonalize, takes=("p", "grad")),
    ),
)
