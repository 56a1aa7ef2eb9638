"""What Megatron's datasets ask of `helpers_cpp`, which a checkout has only after `make`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def build_sample_idx_int64(
    sizes: Array,
    documents: Array,
    length: int,
    epochs: int,
    tokens_per_epoch: int,
    drops_the_rest: bool = True,
    extra: int = 1,
) -> Array:
    """For each sample's start: a place in `documents`, and an offset in that document."""
    samples, rest = divmod(epochs * tokens_per_epoch - extra, length)
    samples += bool(rest and not drops_the_rest)
    lengths = sizes[documents].astype(np.int64)
    ends = lengths.cumsum()
    starts = np.minimum(np.arange(samples + 1) * length, ends[-1] - extra)
    places = ends.searchsorted(starts + extra)
    places[0] = 0
    return np.stack([places, starts - (ends - lengths)[places]], axis=1)


def build_sample_idx_int32(*arguments: Any) -> Array:
    return build_sample_idx_int64(*arguments).astype(np.int32)


def build_blending_indices(
    datasets: Array, samples: Array, weights: Array, count: int, size: int, verbose: bool
) -> None:
    _blend(datasets[:size], samples, np.asarray(weights), np.full(count, size + 1))


def build_exhaustive_blending_indices(
    datasets: Array, samples: Array, sizes: Array, count: int
) -> None:
    _blend(datasets, samples, np.asarray(sizes) / sum(sizes), np.asarray(sizes))


def _blend(datasets: Array, samples: Array, weights: Array, limits: Array) -> None:
    """Each sample comes from the dataset that is furthest behind its share."""
    taken = np.zeros(len(weights), np.int64)
    for number in range(len(datasets)):
        behind = np.where(taken < limits, weights * max(number, 1) - taken, -np.inf)
        datasets[number] = chosen = behind.argmax()
        samples[number] = taken[chosen]
        taken[chosen] += 1
