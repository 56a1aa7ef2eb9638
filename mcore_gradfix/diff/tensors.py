"""Put a tensor together from what its ranks hold, by the weights' digests alone.

Ranks with the same digest hold the same weights, and are replicas. The exception is weights that
repeat, such as the shards of a constant: there only the gradients tell the shards apart.

Under a sharded optimizer each rank has a range of the gradient, and the ranges are joined. A
DTensor's gradient may be a partial sum: its ranks' buckets are added, and give the norm's estimate.
"""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from ..record.file import Part
from .sketch import Sketch, added, error, joined, ratio

_SAME = 1e-5
"""Fingerprints of one gradient differ only by the order in which a device added it up."""
_LOOK_BACK = 4


class Weights(NamedTuple):
    digest: int
    size: int


class Copy(NamedTuple):
    """A shard, or the whole tensor, with all of its gradient."""

    rank: int
    """The one that holds its first element."""
    sketch: Sketch


def _sum(weights: Iterable[Weights]) -> Weights:
    return Weights(*map(sum, zip(Weights(0, 0), *weights, strict=True)))


class Tensor:
    """Given the parts of several names, it stands for all those tensors as one."""

    def __init__(self, name: str, of_each_name: Sequence[Sequence[tuple[int, Part]]]) -> None:
        self.name, self.count = name, len(of_each_name)
        self.copies: dict[Weights, list[Copy]] = defaultdict(list)
        self.has_gap = False
        """Whether the gradient of some elements is on no rank."""
        self.parts = of_each_name
        self.names = [parts[0][1].name for parts in of_each_name if parts]
        everywhere = [part for parts in of_each_name for _, part in parts]
        self.is_trained = all(part.values for part in everywhere)
        firsts = (Weights(part.digest, part.size) for part in everywhere if part.start == 0)
        self.all_weights = _sum(firsts)
        """Each copy's."""
        self.mean_hash = Fraction(self.all_weights.digest, self.all_weights.size or 1)
        """Neither replicas nor shards change it."""
        shards = {Weights(part.digest, part.size) for part in everywhere}
        self.weights = _sum(shards)
        """Each shard once."""
        for parts in of_each_name if self.is_trained else ():
            by_shard = defaultdict(list)
            for rank, part in parts:
                by_shard[Weights(part.digest, part.size)].append((rank, part))
            for shard, held in by_shard.items():
                self.copies[shard] += self._reduced([*self._chained(held)], held[0][1].addends)

    def _chained(self, held: list[tuple[int, Part]]) -> Iterator[Copy]:
        """A sharded optimizer leaves each rank a range. Each chain of them is one copy."""
        starting_at: dict[int, deque[tuple[int, Part]]] = defaultdict(deque)
        for rank, part in held:
            starting_at[part.start].append((rank, part))
        while starting_at[0]:
            chain = [starting_at[0].popleft()]
            while following := starting_at[chain[-1][1].stop]:
                chain.append(following.popleft())
            self.has_gap |= chain[-1][1].stop < chain[-1][1].size
            yield Copy(chain[0][0], joined(Sketch.of(part.values) for _, part in chain))
        self.has_gap |= any(starting_at.values())

    @staticmethod
    def _reduced(copies: list[Copy], addends: int) -> list[Copy]:
        if addends == 1 or not copies:
            return copies
        total = added(copy.sketch for copy in copies).repeated(addends / len(copies))
        return [Copy(copies[0].rank, total)]

    @functools.cached_property
    def distinct(self) -> dict[Weights, list[Copy]]:
        """For each shard, one copy of each gradient that it has."""
        return {shard: _distinct(copies) for shard, copies in self.copies.items()}

    @functools.cached_property
    def distinct_weights(self) -> Weights:
        return _sum(shard for shard, copies in self.distinct.items() for _ in copies)

    @functools.cached_property
    def total(self) -> Sketch:
        return joined(copy.sketch for copies in self.distinct.values() for copy in copies)

    @property
    def is_constant(self) -> bool:
        return self.total.spectrum is not None

    @property
    def varies(self) -> bool:
        """Whether some equal weights have different gradients."""
        return any(len(copies) > 1 for copies in self.distinct.values())

    def versions(self) -> list[Copy]:
        """The whole gradient as the first replicas have it, then as the next that differ do."""
        return self._versions

    @functools.cached_property
    def _versions(self) -> list[Copy]:
        """It is asked for once for each of the other run's, which may be as many as its ranks."""
        shards = sorted(self.distinct.values(), key=len, reverse=True)
        return [
            Copy(copy.rank, joined(each[min(n, len(each) - 1)].sketch for each in shards))
            for n, copy in enumerate(shards[0])
        ]

    def mean(self, size: int) -> Sketch:
        """Over all the copies, for `size` elements. It needs no telling of shards from replicas."""
        everything = joined(copy.sketch for copies in self.copies.values() for copy in copies)
        return everything.repeated(size / self.all_weights.size)

    def summed(self) -> Sketch:
        """What it would be once the replicas had added their gradients up."""
        return joined(added(copy.sketch for copy in copies) for copies in self.copies.values())

    @functools.cached_property
    def update(self) -> "Tensor | None":
        """The change of its weights, as a tensor of its own. `None` unless all of it is known."""
        parts = [
            [
                (rank, part._replace(values=part.change, addends=1))
                for rank, part in each
                if part.change
            ]
            for each in self.parts
        ]
        found = Tensor(self.name, parts)
        is_whole = found.copies and not found.has_gap and found.weights == self.weights
        return found if is_whole else None

    @functools.cached_property
    def weights_rounding(self) -> float:
        """The root mean square, over the elements."""
        parts = [part for each in self.parts for _, part in each if part.change]
        elements = sum(part.stop - part.start for part in parts)
        return math.hypot(*(part.rounding for part in parts)) / math.sqrt(elements or 1)

    @functools.cached_property
    def clipped_by(self) -> dict[int, float]:
        """By rank, as far as it is known. Zeros show no factor."""
        held = (each for parts in self.parts for each in parts)
        return {r: part.clipped_by for r, part in held if part.clipped_by and any(part.values[:1])}

    @property
    def is_said_to_be_whole(self) -> bool:
        return all(part.is_shard is False for parts in self.parts for _, part in parts)

    def has_the_weights_of(self, other: "Tensor") -> bool:
        """Zeros add nothing to a digest, so rows of padding may differ in number."""
        return self.weights.digest == other.weights.digest or self.mean_hash == other.mean_hash


def _distinct(copies: list[Copy]) -> list[Copy]:
    """Equal gradients have equal norms, so a sort brings them together."""
    found: list[Copy] = []
    for copy in sorted(copies, key=lambda each: each.sketch.norm):
        nearest = (each.sketch for each in reversed(found[-_LOOK_BACK:]))
        if not any(_is_same(copy.sketch, each) for each in nearest):
            found.append(copy)
    return sorted(found, key=lambda each: each.rank)


def _is_same(found: Sketch, other: Sketch) -> bool:
    """Most that differ do so in their norms, which is far quicker to see."""
    is_exact = found.squares is not None and other.squares is not None
    if is_exact and abs(ratio(found, other) - 1) > _SAME:
        return False
    return found == other or error(found, other) <= _SAME
