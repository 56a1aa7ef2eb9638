"""Put the ranks' weights together, and measure how far apart weights are."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mcore_gradfix.compare.shards import shard_of
from mcore_gradfix.rigs.steps import step_of

Weights = Mapping[str, Tensor]


def assembled(
    ranks: Sequence[Weights],
    like: Weights,
    sections: Mapping[str, tuple[int, ...]],
    last_replica: bool = False,
) -> Weights:
    """The one-rank model. A checkpoint keeps the first replica of each shard, and so does this."""
    whole = {name: torch.full_like(weight, math.nan) for name, weight in like.items()}
    for rank in range(len(ranks))[:: 1 if last_replica else -1]:
        for name, shard in ranks[rank].items():
            places = torch.arange(like[name].numel()).view(like[name].shape)
            own = shard_of(places, name, shard.shape, rank, sections.get(name, (1,)))
            whole[name].view(-1)[own] = shard
    return whole


def rounded_otherwise(weights: Weights, seed: int) -> Weights:
    """Each element moved to the next number of its dtype, up or down. Zeros stay."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: weight.nextafter(weight * 2 * torch.randint(2, weight.shape, generator=generator))
        for name, weight in weights.items()
    }


def distance(one: Weights, other: Weights) -> float:
    return step_of({name: one[name] - other[name] for name in one}).grad_norm
