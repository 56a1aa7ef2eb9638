"""Measure how far each tensor of run B is from run A's. What that means is for `judge`."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from .matching import Pair, is_padded
from .sketch import Distance, Sketch, distance, error, is_concentrated
from .tensors import Copy, Tensor

ZERO, GAP = "zero in both runs", "no rank has the gradient of some elements"
_STARTS_AT_ZERO_FREELY = re.compile("bias|norm|(^|[._])ln", re.IGNORECASE)
_SEVERAL = 4


class Gap(NamedTuple):
    x: Tensor
    y: Tensor
    """In A, and in B."""
    reference: Sketch
    found: Sketch
    """Of their replicas, the two that are furthest apart."""
    rank: int
    distance: Distance
    spreads: tuple[float, float]
    """In each run, the error between ranks that hold equal weights."""
    is_coarse: bool
    """Whether its rounding can look like a factor, or be measured only roughly."""
    update: Distance | None = None
    update_norms: tuple[float, float] = (0.0, 0.0)
    update_spreads: tuple[float, float] = (0.0, 0.0)
    empty_rank: str | None = None
    """One that has a shard of it, and no gradient at all."""

    @property
    def name(self) -> str:
        return self.x.name

    @property
    def size(self) -> int:
        return min(self.x.distinct_weights.size, self.y.distinct_weights.size)

    @property
    def largest_size(self) -> float:
        """The root mean square of its elements, in the run where that is larger."""
        return max(self.reference.norm, self.found.norm) / math.sqrt(self.size)

    @property
    def is_of_version_1(self) -> bool:
        return any(each.parts[0][0][1].is_of_version_1 for each in (self.x, self.y))

    @property
    def is_dormant(self) -> bool:
        """Whether it starts as zeros, as `lora_B` does, so that no gradient passes through it."""
        return self.x.weights.digest == 0 and not _STARTS_AT_ZERO_FREELY.search(self.name)

    @property
    def has_figures(self) -> bool:
        return 0 < abs(self.distance.factor) < math.inf


class Unmeasured(NamedTuple):
    name: str
    why: str
    is_wrong: bool = False


def measure(pairs: Iterable[Pair]) -> dict[str, Gap | Unmeasured]:
    trained = [(x, y) for x, y in pairs if x.is_trained or y.is_trained]
    sides = [[pair[side] for pair in trained if pair[side].is_trained] for side in (0, 1)]
    adds_up_later = [*map(_reduces_in_its_step, sides)]
    found = {x.name: _unmeasured(x, y) or _gap(x, y, adds_up_later) for x, y in trained}
    for side, tensors in enumerate(sides):
        for rank, names in () if adds_up_later[side] else _empty_ranks(tensors).items():
            for x, y in trained:
                if (x, y)[side].name in names and isinstance(gap := found[x.name], Gap):
                    found[x.name] = gap._replace(empty_rank=f"rank {rank}{' in A' * (not side)}")
    return found


def typical_size(gaps: Iterable[Gap]) -> float:
    sizes = (gap.reference.norm / math.sqrt(gap.size) for gap in gaps)
    return median([size for size in sizes if size] or [0.0])


def _unmeasured(x: Tensor, y: Tensor) -> Unmeasured | None:
    if x.is_trained != y.is_trained:
        return Unmeasured(x.name, f"trained in {'A' if x.is_trained else 'B'} only", True)
    if x.has_gap or y.has_gap:
        return Unmeasured(x.name, GAP)
    if not x.total.is_finite and not y.total.is_finite:
        return Unmeasured(x.name, "not finite in both runs")
    if not x.total.is_finite or not y.total.is_finite:
        return Unmeasured(x.name, f"not finite in {'B' if x.total.is_finite else 'A'}", True)
    return None if x.total.norm or y.total.norm else Unmeasured(x.name, ZERO)


def _gap(x: Tensor, y: Tensor, adds_up_later: Sequence[bool]) -> Gap:
    pending = [
        is_later and _is_pending(tensor, other)
        for is_later, tensor, other in zip(adds_up_later, (x, y), (y, x), strict=True)
    ]
    if any(pending):  # whether the optimizer takes the sum or the mean, only the update can tell
        ours, theirs = (_reduced(*each) for each in zip((x, y), pending, strict=True))
        both = ((a, b) for a in ours[: 1 if all(pending) else None] for b in theirs)
        a, b = min(both, key=lambda each: error(each[1].sketch, each[0].sketch))
    else:
        a, b = max(_candidates(x, y), key=lambda each: error(each[1].sketch, each[0].sketch))
    spreads = 0.0 if pending[0] else _spread(x), 0.0 if pending[1] else _spread(y)
    apart = distance(b.sketch, a.sketch)
    gap = Gap(x, y, a.sketch, b.sketch, b.rank, apart, spreads, is_concentrated(a.sketch))
    if not (x.update and y.update):
        return gap
    sizes = [(each.weights if any(pending) else each.distinct_weights).size for each in (x, y)]
    sizes = sizes if is_padded(x, y) else [min(sizes)] * 2
    before, after = x.update.mean(sizes[0]), y.update.mean(sizes[1])
    return gap._replace(
        update=distance(after, before) if before.is_finite and after.is_finite else _NOT_FINITE,
        update_norms=(before.norm, after.norm),
        update_spreads=(_spread(x.update), _spread(y.update)),
    )


_NOT_FINITE = Distance(math.inf, 0.0)


def _spread(tensor: Tensor) -> float:
    if not tensor.varies:
        return 0.0
    largest, *others = sorted((c.sketch for c in tensor.versions()), key=lambda each: -each.norm)
    return max(error(each, largest) for each in others)


def _candidates(x: Tensor, y: Tensor) -> list[tuple[Copy, Copy]]:
    """What has to be equal. It is one pair, unless a run has replicas that differ."""

    def alike(ours: tuple[int, int], theirs: tuple[int, int]) -> bool:
        return ours == theirs or (ours[0] == theirs[0] != 0)

    if alike(x.distinct_weights, y.distinct_weights):
        return [(Copy(0, x.total), Copy(_first_rank(y), y.total))]
    is_whole = alike(x.weights, y.weights) or is_padded(x, y)
    if is_whole and not (x.varies and y.varies):
        return [(ours, theirs) for ours in x.versions() for theirs in y.versions()]
    size = min(x.distinct_weights.size, y.distinct_weights.size)
    return [(Copy(0, x.mean(size)), Copy(_first_rank(y), y.mean(size)))]


def _first_rank(tensor: Tensor) -> int:
    return min(copy.rank for copies in tensor.copies.values() for copy in copies)


def _reduces_in_its_step(tensors: Sequence[Tensor]) -> bool:
    """Replicas whose gradients differ all made one update, as under Horovod's optimizer."""
    usable = (t for t in tensors if not t.has_gap and t.total.is_finite and not t.is_constant)
    updates = [tensor.update for tensor in usable if tensor.varies and _spread(tensor) > 0.1]
    known = [each for each in updates if each and not each.varies]
    return len(known) == len(updates) and any(each.total.norm for each in known)


def _is_pending(tensor: Tensor, other: Tensor) -> bool:
    are_replicas = tensor.is_said_to_be_whole and tensor.weights.size >= other.weights.size
    return tensor.varies and are_replicas and bool(tensor.update and not tensor.update.varies)


def _reduced(tensor: Tensor, is_pending: bool) -> list[Copy]:
    if not is_pending:
        return [Copy(_first_rank(tensor), tensor.total)]
    shares = (tensor.weights.size / tensor.all_weights.size, 1.0)
    return [Copy(_first_rank(tensor), tensor.summed().repeated(share)) for share in shares]


def _empty_ranks(tensors: Sequence[Tensor]) -> dict[int, set[str]]:
    """Those with only zeros, each with the tensors that have a gradient on the other ranks."""
    held = [(t, rank, part) for t in tensors for parts in t.parts for rank, part in parts]
    busy = {rank for _, rank, part in held if part.values[0] or part.addends > 1}
    lost = [(rank, t.name) for t, rank, _ in held if rank not in busy and t.copies and t.total.norm]
    counts = Counter(rank for rank, _ in lost)
    first = [rank for rank, count in counts.items() if count >= _SEVERAL][:_SEVERAL]
    return {rank: {name for other, name in lost if other == rank} for rank in first}
