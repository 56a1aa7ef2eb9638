"""What Megatron's optimizers are about to apply, and what came of it."""

from collections.abc import Iterator
from typing import Any

from ...patching.framework import Axis, LocalParameter, Outcome, Updates
from ..pytorch import is_distributed_shard, local
from .gradients import reduced_gradients
from .models import unwrapped
from .names import globally_named
from .optimizers import OPTIMIZER_MODULE, OPTIMIZERS

_GROUPS = {
    "TP": "tensor_model_parallel",
    "CP": "context_parallel",
    "DP": "data_parallel",
    "PP": "pipeline_model_parallel",
    "EP": "expert_model_parallel",
    "ETP": "expert_tensor_parallel",
}
_MODES = {
    "SP": "sequence_parallel",
    "per-token loss": "calculate_per_token_loss",
    "aux loss": "moe_aux_loss_coeff",
    "z-loss": "moe_z_loss_coeff",
    "indexer loss": "dsa_indexer_loss_coeff",
    "MTP": "mtp_num_layers",
    "recomputing": "recompute_granularity",
}


def _local_parameters(optimizer: Any, chunks: list[Any]) -> Iterator[LocalParameter]:
    scale = optimizer.get_loss_scale()
    # Muon's gives each parameter to one rank, and may send it in the next forward pass.
    sends_later = any(
        type(each).__name__.startswith("LayerWise") and getattr(each, "overlap_param_gather", False)
        for each in (optimizer, *getattr(optimizer, "chained_optimizers", ()))
    )
    for chunk in chunks:
        parts = {id(part.parameter): part for part in reduced_gradients(chunk)}
        for name, parameter in globally_named([unwrapped(chunk)]):
            is_tagged = bool(getattr(parameter, "tensor_model_parallel", False))
            is_shard = is_tagged or is_distributed_shard(parameter)
            held = LocalParameter(
                name, local(parameter), parameter.requires_grad, is_shard=is_shard
            )
            if part := parts.get(id(parameter)):
                master = local(getattr(parameter, "main_param", None))
                is_of_the_part = master is not None and master.numel() == part.values.numel()
                held = held._replace(
                    gradient=part.values,
                    start=part.start,
                    scale=scale,
                    master=master if is_of_the_part else None,
                    is_updated_later=sends_later and not is_of_the_part,
                )
            yield held


def _outcome(optimizer: Any, result: Any) -> Outcome:
    """Without clipping, some of the optimizers report a norm of zero."""
    is_applied, grad_norm = result[:2]
    return Outcome(is_applied, grad_norm or None, getattr(optimizer.config, "clip_grad", None))


def _axes(_: Any) -> dict[str, Axis]:
    """A job that brings its own process groups has none here."""
    from megatron.core import parallel_state

    if not parallel_state.is_initialized():
        return {}
    groups = {
        axis: getattr(parallel_state, f"get_{name}_group")() for axis, name in _GROUPS.items()
    }
    # The experts' axes number the same ranks again, so they tell none apart.
    return {
        axis: Axis(group.size(), 0 if axis in ("EP", "ETP") else group.rank())
        for axis, group in groups.items()
    }


def _modes(_: Any, chunks: list[Any]) -> Iterator[str]:
    config = chunks[0].config
    yield from (mode for mode, field in _MODES.items() if getattr(config, field, None))
    if "global_aux_loss" in getattr(config, "moe_router_load_balancing_type", ()):
        yield "global_aux_loss"
    if model_type := getattr(config, "hf_model_type", None):  # mcore-bridge's
        yield model_type
    if not hasattr(chunks[0], "bucket_groups"):
        yield "FSDP"


UPDATES = Updates(
    methods=tuple((OPTIMIZER_MODULE, f"{name}.step") for name in OPTIMIZERS),
    parameters=_local_parameters,
    outcome=_outcome,
    axes=_axes,
    modes=_modes,
    pairs_experts_by_name=True,
)
