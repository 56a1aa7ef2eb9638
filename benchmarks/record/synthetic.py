"""Recordings of one model on any number of ranks, written with no job.

A tensor is made of as many pieces as there can be ranks. Fingerprints add up, so that of any range
of pieces is the difference of two running sums.
"""

import itertools
import math
import operator
import random
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

from mcore_gradfix.record import file
from mcore_gradfix.record.file import Header, Part, Update

MOST_RANKS, TP, LAYERS = 1024, 4, 4
UNREDUCED, SCALED = "layers.0.router", "layers.0.matrix"
_PIECE = 1000  # elements
# Of each tensor in a layer: whether TP shards it, whether DP ranks each get a range of its
# gradient, and whether its weights are constant.
_KINDS = {
    "matrix": (True, True, False),
    "column": (True, False, False),
    "router": (False, False, False),
    "norm": (False, False, True),
    "bias": (True, False, True),
}
TENSORS = LAYERS * len(_KINDS)


class _Tensor:
    def __init__(self, name: str, kind: str) -> None:
        self.name = name
        self.is_sharded, self.is_scattered, is_constant = _KINDS[kind]
        draw = random.Random(name)

        def piece() -> list[float]:
            spectrum = [draw.uniform(-1, 1) for _ in range(2 * len(file.FREQUENCIES) * is_constant)]
            buckets = [draw.uniform(-1, 1) for _ in range(1 if is_constant else file.BUCKETS)]
            zeros = [0.0] * (file.BUCKETS - len(buckets))
            return [math.hypot(*buckets, *spectrum) ** 2, *buckets, *zeros, *spectrum]

        pieces = [piece() for _ in range(MOST_RANKS)]
        digests = (_PIECE if is_constant else draw.getrandbits(40) for _ in pieces)
        self._digests = [*itertools.accumulate(digests, initial=0)]
        self._sums = [[0.0] * len(pieces[0])]
        for each in pieces:
            self._sums.append([*map(operator.add, self._sums[-1], each)])

    def part(self, shard: range, gradient: range) -> Part:
        squares, *rest = map(operator.sub, self._sums[gradient.stop], self._sums[gradient.start])
        digest = self._digests[shard.stop] - self._digests[shard.start]
        start, stop = ((end - shard.start) * _PIECE for end in (gradient.start, gradient.stop))
        values = array("f", [math.sqrt(squares), *rest])
        return Part(self.name, len(shard) * _PIECE, digest, start, stop, 1, values)


def _share(pieces: range, count: int, place: int) -> range:
    size = len(pieces) // count
    return pieces[place * size : (place + 1) * size]


class Model:
    def __init__(self) -> None:
        names = itertools.product(range(LAYERS), _KINDS)
        self._tensors = [_Tensor(f"layers.{layer}.{kind}", kind) for layer, kind in names]

    def write_with_tp(self, folder: Path, ranks: int, is_faulty: bool) -> None:
        """The fault is that DP ranks never add up the gradient of `UNREDUCED`."""
        replicas = ranks // TP

        def parts(rank: int) -> Iterator[Part]:
            dp, tp = divmod(rank, TP)
            for each in self._tensors:
                shard = _share(range(MOST_RANKS), *((TP, tp) if each.is_sharded else (1, 0)))
                part = each.part(shard, _share(shard, replicas, dp) if each.is_scattered else shard)
                if is_faulty and each.name == UNREDUCED:
                    term = each.part(shard, _share(shard, replicas, dp))
                    part = part._replace(values=term.values)
                yield part

        _write(folder, ranks, lambda r: {"TP": (TP, r % TP), "DP": (replicas, r // TP)}, parts)

    def write_fully_sharded(self, folder: Path, ranks: int, is_faulty: bool) -> None:
        """The fault is that the last rank doubles its shard of `SCALED`."""

        def parts(rank: int) -> Iterator[Part]:
            shard = _share(range(MOST_RANKS), ranks, rank)
            for each in self._tensors:
                part = each.part(shard, shard)
                if is_faulty and each.name == SCALED and rank == ranks - 1:
                    part = part._replace(values=array("f", [2 * x for x in part.values]))
                yield part

        _write(folder, ranks, lambda rank: {"DP": (ranks, rank)}, parts)


def _write(
    folder: Path,
    ranks: int,
    axes: Callable[[int], dict[str, tuple[int, int]]],
    parts: Callable[[int], Iterator[Part]],
) -> None:
    samples = {"tokens": [*range(file.SAMPLE_BUCKETS)]}
    for rank in range(ranks):
        header = Header(rank, ranks, 1, "synthetic", axes(rank), [], {}, [], [], [], [])
        path = file.create(folder, header)
        file.append(path, Update(1, samples=samples, parts=[*parts(rank)]))
        file.finish(path)
