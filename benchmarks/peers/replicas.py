"""The two peers that compare weights among ranks. Every rank calls them, after a step."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.utils import check_param_hashes_across_dp_replicas
from torch import Tensor

from mcore_gradfix.compare.comparison import drifted
from mcore_gradfix.harness.weights import parameters_by_global_name


def hashes_differ(chunks: list[Any]) -> bool:
    return not check_param_hashes_across_dp_replicas(chunks, cross_check=True)


def differing_replicas(chunks: list[Any], whole: Mapping[str, Tensor]) -> set[str]:
    """Bit for bit, on every axis. The shapes of the `whole` model tell shards from replicas, so
    that Megatron's tags, which some of the faults get wrong, cannot mislead it."""
    own = {name: p.detach() for name, p in parameters_by_global_name(chunks).items()}
    flat = torch.cat([weight.flatten() for weight in own.values()])
    flats = [torch.empty_like(flat) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(flats, flat)
    names: list[Any] = [None] * len(flats)  # under EP, ranks hold other experts of the same sizes
    torch.distributed.all_gather_object(names, [*own])
    sizes = [weight.numel() for weight in own.values()]
    ranks = [dict(zip(n, f.split(sizes), strict=True)) for n, f in zip(names, flats, strict=True)]
    return drifted(ranks, whole)
