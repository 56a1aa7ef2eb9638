"""Which part of the one-rank model a rank's parameter is.

It is worked out from names and shapes, never from Megatron's tags: those are under test. A
mistake here changes the loss, which every comparison includes.
"""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compare.shards import shard_of
from ..frameworks.megatron.names import EMBEDDING, PEFT_COPY, globally_named
from .accelerator import on_device

Chunks = nn.Module | Sequence[nn.Module]
"""A model, or one rank's virtual pipeline stages of it."""
# LoRA's first factor, in PEFT and in Megatron-Bridge. Its rows are the rank, not the projections.
# Canonical LoRA has an adapter for each projection.
_NOT_STACKED = re.compile(r"\b(lora_A|linear_in|adapter_up|adapter_gate)\.")
_EXPERTS_ADAPTER = re.compile(r"\.experts\..*\.linear_(in|out)\.weight$")


def chunks_of(model: Chunks) -> list[Any]:
    return [model] if isinstance(model, nn.Module) else list(model)


def parameters_by_global_name(model: Chunks) -> dict[str, nn.Parameter]:
    return dict(globally_named(chunks_of(model)))


def stacked_sections(model: Chunks) -> dict[str, tuple[int, ...]]:
    """For weights that stack several projections, each sharded by itself: their relative sizes."""
    sections = {
        parameter: sizes
        for chunk in chunks_of(model)
        for module in chunk.modules()
        for child, sizes in _stacked_children(module)
        for name, parameter in child.named_parameters()
        if not _NOT_STACKED.search(name)
    }
    return {n: sections[p] for n, p in parameters_by_global_name(model).items() if p in sections}


def _stacked_children(module: Any) -> Iterator[tuple[nn.Module, tuple[int, ...]]]:
    if "linear_fc1" in module._modules:
        if getattr(getattr(module, "config", None), "gated_linear_unit", False):
            yield module.linear_fc1, (1, 1)
    elif hasattr(module, "d_inner") and hasattr(module, "in_proj"):  # Mamba
        inner, state = module.d_inner, module.ngroups * module.d_state
        yield module.in_proj, (inner, inner, state, state, module.nheads)
        for name in {"conv1d", "conv1d_weight", "conv1d_bias"} & {*dir(module)}:
            yield nn.ParameterList([getattr(module, name)]), (inner, state, state)
    # mcore-bridge's gated delta net orders these by head instead.
    elif hasattr(module, "qk_dim") and type(module).__module__.startswith("megatron."):
        qkv = (module.qk_dim, module.qk_dim, module.v_dim)
        yield module.conv1d, qkv
        yield module.in_proj, (*qkv, module.v_dim, module.num_value_heads, module.num_value_heads)


def stacked_experts(model: Chunks) -> set[str]:
    """Weights with a matrix for each local expert. They are compared with all experts, as the
    last dimension, so that what is left to split is as in any other weight."""
    named = parameters_by_global_name(model).items()
    return {name for name, each in named if each.dim() == 3 and _EXPERTS_ADAPTER.search(name)}


def of_all_experts(local: Tensor) -> Tensor:
    group = _expert_group()
    parts = [torch.empty_like(local) for _ in range(group.size())]
    torch.distributed.all_gather(parts, local, group=group)
    return torch.cat(parts).movedim(0, -1).contiguous()


def _expert_group() -> Any:
    from megatron.core import parallel_state

    return parallel_state.get_expert_model_parallel_group()


def random_weights(model: Chunks, salt: str = "") -> dict[str, Tensor]:
    """Weights for a one-rank model."""
    drawn = {n: random_weight(salt + n, p) for n, p in parameters_by_global_name(model).items()}
    return drawn | {
        name: of_all_experts(on_device(drawn[name])).cpu() for name in stacked_experts(model)
    }


def random_weight(name: str, like: Tensor) -> Tensor:
    """Never zero: a zero `lora_B` or `conv1d` hides faults."""
    if not like.is_floating_point():
        return like.detach().to("cpu", copy=True)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(like.shape, generator=generator)
    # Gated delta net forgets at the rate exp(A_log). If it forgets at once, rounding is amplified.
    centre = -3.0 if name.endswith("A_log") else 0.5
    weight: Tensor = (
        0.5 * noise * like.shape[-1] ** -0.5 if like.dim() > 1 else centre + 0.1 * noise
    )
    return weight.to(like.dtype)


def _tied_weight(name: str, weights: Mapping[str, Tensor]) -> str:
    """PEFT may have copied a tied weight on one rank and not on this stage, or the reverse."""
    in_use = (other for other in weights if ".original_module." not in other)
    plain = re.sub(PEFT_COPY, "", name)
    return next((other for other in in_use if re.sub(PEFT_COPY, "", other) == plain), name)


def shards_of(model: Chunks, wholes: Mapping[str, Tensor]) -> Iterator[tuple[str, Any, Tensor]]:
    """For each parameter: the name of its whole, itself, and its part of that whole."""
    rank, sections = torch.distributed.get_rank(), stacked_sections(model)
    by_expert = stacked_experts(model)
    for name, parameter in parameters_by_global_name(model).items():
        if name not in wholes and EMBEDDING in name:
            name = _tied_weight(name, wholes)
        if name not in wholes:
            raise ValueError(f"{name} is on rank {rank} but not in the one-rank model")
        whole, stacked = wholes[name], sections.get(name, (1,))
        if name in by_expert:
            whole = whole.split(len(parameter), -1)[_expert_group().rank()]
            part = shard_of(whole, name, parameter.movedim(0, -1).shape, rank, stacked)
            yield name, parameter, part.movedim(-1, 0)
        else:
            yield name, parameter, shard_of(whole, name, parameter.shape, rank, stacked)


@torch.no_grad()
def load_shards(model: Chunks, weights: Mapping[str, Tensor]) -> None:
    for _, parameter, part in shards_of(model, weights):
        parameter.copy_(part)
