"""Which part of the one-rank model a rank's parameter is.

It is worked out from names and shapes, never from Megatron's tags: those are under test. A
mistake here changes the loss, which every comparison includes.
"""

import re
import zlib
from collections.abc import Mapping

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

_LOCAL_EXPERT_NUMBER = re.compile(
    r"(?<=\.local_experts\.)\d+|(?<=\.weight)\d+$|(?<=\.bias)\d+$"  # sequential, then grouped
)
_GATED_PROJECTION = ".linear_fc1."


def parameters_by_global_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Parameters under the names they have on one rank, where experts are numbered globally."""
    named = dict(model.named_parameters())
    numbers = [int(number) for name in named for number in _LOCAL_EXPERT_NUMBER.findall(name)]
    first = (max(numbers, default=0) + 1) * parallel_state.get_expert_model_parallel_rank()
    return {
        _LOCAL_EXPERT_NUMBER.sub(lambda number: str(first + int(number[0])), name): parameter
        for name, parameter in named.items()
    }


def shard_of(whole: Tensor, name: str, shape: torch.Size, rank: int) -> Tensor:
    """The part of `whole` that has `shape` on global rank `rank`: TP and ETP vary fastest."""
    if whole.shape == shape:
        return whole
    split = [dim for dim, size in enumerate(shape) if size != whole.shape[dim]]
    if len(split) != 1 or whole.shape[split[0]] % shape[split[0]]:
        raise ValueError(f"{name} is {list(shape)}, which is no shard of {list(whole.shape)}")
    dim = split[0]
    ranks = whole.shape[dim] // shape[dim]
    # A gated projection stacks gate and up, and each rank holds a part of both.
    stacked = whole.chunk(2, dim) if _GATED_PROJECTION in name and dim == 0 else (whole,)
    return torch.cat([part.chunk(ranks, dim)[rank % ranks] for part in stacked], dim)


def random_weights(model: nn.Module) -> dict[str, Tensor]:
    """Weights for a one-rank model. None is zero: a zero `lora_B` or `conv1d` hides faults."""
    weights = {}
    for name, parameter in parameters_by_global_name(model).items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            weights[name] = 0.5 * noise * parameter.shape[-1] ** -0.5
        else:
            weights[name] = 0.5 + 0.1 * noise
    return weights


@torch.no_grad()
def load_shards(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    rank = torch.distributed.get_rank()
    for name, parameter in parameters_by_global_name(model).items():
        parameter.copy_(shard_of(weights[name], name, parameter.shape, rank))
