"""Say in words how a tensor differs, once `judge` has found that it does."""

import math
import operator
from collections.abc import Sequence

from ..compare.factors import name_factor, subsets
from .gaps import Gap
from .reading import Recording
from .sketch import Sketch, added, error, joined
from .tensors import Copy, Tensor

PARTLY_WRONG = "part of it is wrong"


def of_factor(factor: float, allowed: float, runs: Sequence[Recording]) -> str:
    """By B's layout, or else by A's."""
    if factor < 0:
        return "has the opposite sign"
    in_a = name_factor(1 / factor, allowed, runs[0].sizes)
    in_b = name_factor(factor, allowed, runs[1].sizes)
    return f"{in_a} in A" if in_b == "scaled wrongly" != in_a else in_b


def of_replicas(gap: Gap, differ: Sequence[bool], allowed: float, runs: Sequence[Recording]) -> str:
    if all(differ):
        return "replicas disagree in both runs"
    if differ[1]:
        return _missing_reduction(gap.y, gap.reference, allowed, runs[1])
    return f"{_missing_reduction(gap.x, gap.found, allowed, runs[0])} in A"


def _missing_reduction(tensor: Tensor, expected: Sketch, allowed: float, run: Recording) -> str:
    """Look for the fewest axes across which each shard's first replicas add up."""
    for across in subsets([*run.sizes]):
        groups = [_peers(copies, run, across) for copies in tensor.copies.values()]
        errors = {
            verb: error(joined(added(g).repeated(1 / len(g) ** mean) for g in groups), expected)
            for mean, verb in enumerate(("reduced", "averaged"))
        }
        if errors[verb := min(errors, key=errors.__getitem__)] <= allowed:
            return f"never {verb} across {' and '.join(across)}"
    return "replicas disagree"


def _peers(copies: list[Copy], run: Recording, across: Sequence[str]) -> list[Sketch]:
    """The first copy, and those whose places differ from its own only on these axes."""

    def place(copy: Copy) -> list[int]:
        return [at for axis, (_, at) in run.headers[copy.rank].axes.items() if axis not in across]

    first = place(copies[0])
    return [copy.sketch for copy in copies if place(copy) == first]


def of_direction(gap: Gap) -> str:
    """Look for one shard whose multiple explains the whole difference."""
    shards = [copy for copies in gap.y.distinct.values() for copy in copies]
    apart = [*map(operator.sub, gap.found.buckets, gap.reference.buckets)]
    for rank, shard in () if len(shards) < 2 or gap.y.is_constant else shards:
        length, overlap = math.hypot(*shard.buckets), sum(map(operator.mul, apart, shard.buckets))
        if length and abs(overlap) > 0.98 * length * math.hypot(*apart):
            return f"the shard of rank {rank} is scaled wrongly"
    return PARTLY_WRONG
