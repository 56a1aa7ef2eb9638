"""Hold each tensor of run B against run A's, and say in words how it differs."""

import math
import operator
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..compare.factors import name_factor, subsets
from ..compare.rows import Measure
from ..patching.declaration import Sign
from .matching import Pair, is_padded, refuse_other_weights
from .reading import Recording
from .sketch import Sketch, added, error, joined, ratio
from .tensors import Copy, Tensor
from .tolerance import Tolerance

Rounding = Literal["cannot", "may scale", "may turn"]
PARTLY_WRONG = "part of it is wrong"
ZERO = "zero in both runs"
_FEW = 8  # of the buckets. A dense gradient fills about 21
_NO_GRADIENT = ("no gradient arrives", "no gradient arrives in A")


class Verdict(NamedTuple):
    measure: Measure
    sign: Sign | None = None
    why_unjudged: str | None = None
    norms: tuple[float, float] = (0.0, 0.0)
    """Of the whole gradient, in each run."""
    rounding: Rounding = "cannot"
    """Whether rounding can make a difference of this kind. It makes no clean factor on many
    elements, and no replicas that disagree."""


@dataclass(frozen=True)
class Judge:
    a: Recording
    b: Recording
    tolerance: Tolerance

    def verdicts(self, pairs: Iterable[Pair]) -> list[Verdict]:
        trained = [(x, y) for x, y in pairs if x.is_trained or y.is_trained]
        whole = (x for x, _ in trained if x.is_trained and not x.has_gap)
        sizes = (x.total.norm / math.sqrt(x.distinct_weights.size) for x in whole)
        typical = statistics.median([size for size in sizes if 0 < size < math.inf] or [0.0])
        return [self._verdict(x, y, typical) for x, y in trained]

    def _verdict(self, x: Tensor, y: Tensor, typical: float) -> Verdict:
        def without_figures(diagnosis: str | None, why_unjudged: str | None = None) -> Verdict:
            wrong = int(diagnosis is not None)
            measure = Measure(math.nan, math.nan, 0.0, x.name, 0, wrong, True, diagnosis)
            return Verdict(measure, "direction" if wrong else None, why_unjudged)

        if x.is_trained != y.is_trained:
            return without_figures(f"trained in {'A' if x.is_trained else 'B'} only")
        if x.has_gap or y.has_gap:
            return without_figures(None, "no rank has the gradient of some elements")
        if not x.total.is_finite and not y.total.is_finite:
            return without_figures(None, "not finite in both runs")
        if not x.total.is_finite or not y.total.is_finite:
            return without_figures(f"not finite in {'B' if x.total.is_finite else 'A'}")
        if not x.total.norm and not y.total.norm:
            return without_figures(None, ZERO)

        ours, theirs = max(_candidates(x, y), key=lambda c: self._badness(c[1].sketch, c[0].sketch))
        reference, found = ours.sketch, theirs.sketch
        is_off = self._badness(found, reference) > 1
        split = [side for side in ((x, y), (y, x)) if self._replicas_differ(*side, is_off)]
        diagnosis, sign = self._diagnosis(x, y, reference, found, split) if is_off else (None, None)
        times, gap = ratio(found, reference), error(found, reference)
        rounding: Rounding = "cannot" if sign == "replicas" else "may turn"
        if sign == "factor":
            factor = self._factor(found, reference)
            rest = error(found, reference.scaled(factor))
            if abs(factor - 1) > rest:
                rounding = "may scale" if _is_concentrated(reference) else "cannot"
            gap = math.hypot(
                factor - 1, rest * factor
            )  # which is exact, where `gap` is an estimate
        elif sign == "direction" and not x.has_the_weights_of(y) and gap > 1:
            refuse_other_weights([x.name])  # and not only other rows of padding

        why_unjudged = None
        size = max(reference.norm, found.norm) * min(gap, 1) / math.sqrt(x.distinct_weights.size)
        noise = (
            self.tolerance.noise if reference.norm and found.norm else Tolerance.of("fp32").noise
        )
        if diagnosis in (PARTLY_WRONG, *_NO_GRADIENT) and size < noise * typical:
            diagnosis, sign, why_unjudged = None, None, "so small that rounding decides it"
        wrong, allowed = int(diagnosis is not None), self.tolerance.error
        measure = Measure(times, gap, allowed, x.name, theirs.rank, wrong, not split, diagnosis)
        return Verdict(measure, sign, why_unjudged, (reference.norm, found.norm), rounding)

    def _badness(self, found: Sketch, reference: Sketch) -> float:
        """Above 1 it is more than rounding."""
        is_exact = found.squares is not None and reference.squares is not None
        off_scale = abs(ratio(found, reference) - 1) if is_exact else 0
        return max(off_scale / self.tolerance.scale, error(found, reference) / self.tolerance.error)

    def _replicas_differ(self, tensor: Tensor, other: Tensor, is_off: bool) -> bool:
        if not tensor.varies:
            return False
        if tensor.is_constant or tensor.count > 1:  # equal weights need not be replicas
            return is_off and tensor.distinct_weights.size > other.distinct_weights.size
        first, *others = (copy.sketch for copy in tensor.versions())
        return any(self._badness(each, first) > 1 for each in others)

    def _diagnosis(
        self, x: Tensor, y: Tensor, reference: Sketch, found: Sketch, split: Sequence[Pair]
    ) -> tuple[str, Sign]:
        if len(split) == 2:
            return "replicas disagree in both runs", "replicas"
        if split and split[0][0] is y:
            return self._missing_reduction(y, reference, self.b), "replicas"
        if split:
            return f"{self._missing_reduction(x, found, self.a)} in A", "replicas"
        if not reference.norm or not found.norm:
            return _NO_GRADIENT[bool(found.norm)], "direction"
        factor = self._factor(found, reference)
        is_multiple = factor and error(found, reference.scaled(factor)) <= self.tolerance.error
        if is_multiple and abs(factor - 1) > self.tolerance.scale:
            return self._name(factor), "factor"
        return self._wrong_shard(y, reference, found) or PARTLY_WRONG, "direction"

    @staticmethod
    def _factor(found: Sketch, reference: Sketch) -> float:
        size = ratio(found, reference)
        if not 0 < size < math.inf:
            return 0.0
        return min((size, -size), key=lambda each: error(found, reference.scaled(each)))

    def _name(self, factor: float) -> str:
        """By B's layout, or else by A's."""
        allowed = self.tolerance.scale
        if factor < 0:
            return "has the opposite sign"
        in_b, in_a = (
            name_factor(factor, allowed, self.b.sizes),
            name_factor(1 / factor, allowed, self.a.sizes),
        )
        return f"{in_a} in A" if in_b == "scaled wrongly" != in_a else in_b

    def _missing_reduction(self, tensor: Tensor, expected: Sketch, run: Recording) -> str:
        """Look for the fewest axes across which each shard's first replicas add up."""
        for across in subsets([*run.sizes]):
            groups = [_peers(copies, run, across) for copies in tensor.copies.values()]
            for verb, is_mean in (("reduced", False), ("averaged", True)):
                sums = (added(g).repeated(1 / len(g) if is_mean else 1) for g in groups)
                if error(joined(sums), expected) <= self.tolerance.error:
                    return f"never {verb} across {' and '.join(across)}"
        return "replicas disagree"

    def _wrong_shard(self, tensor: Tensor, reference: Sketch, found: Sketch) -> str | None:
        """Look for one shard whose multiple explains the whole difference."""
        shards = [copy for copies in tensor.distinct.values() for copy in copies]
        if len(shards) < 2 or tensor.is_constant:
            return None
        gap = [*map(operator.sub, found.buckets, reference.buckets)]
        for rank, shard in shards:
            length, overlap = math.hypot(*shard.buckets), sum(map(operator.mul, gap, shard.buckets))
            if length and abs(overlap) > 0.98 * length * math.hypot(*gap):
                return f"the shard of rank {rank} is scaled wrongly"
        return None


def _is_concentrated(gradient: Sketch) -> bool:
    """Whether a few elements make up the norm, so that their rounding looks like a factor."""
    if gradient.spectrum or not (length := math.hypot(*gradient.buckets)):
        return True
    return sum((each / length) ** 4 for each in gradient.buckets) > 1 / _FEW


def _candidates(x: Tensor, y: Tensor) -> list[tuple[Copy, Copy]]:
    """What has to be equal. It is one pair, unless a run has replicas that differ."""
    first_rank = min(copy.rank for copies in y.copies.values() for copy in copies)

    def alike(ours: tuple[int, int], theirs: tuple[int, int]) -> bool:
        return ours == theirs or (ours[0] == theirs[0] != 0)

    if alike(x.distinct_weights, y.distinct_weights):
        return [(Copy(0, x.total), Copy(first_rank, y.total))]
    is_whole = alike(x.weights, y.weights) or is_padded(x, y)
    if is_whole and not (x.varies and y.varies):
        return [(ours, theirs) for ours in x.versions() for theirs in y.versions()]
    size = min(x.distinct_weights.size, y.distinct_weights.size)
    return [(Copy(0, x.mean(size)), Copy(first_rank, y.mean(size)))]


def _peers(copies: list[Copy], run: Recording, across: Sequence[str]) -> list[Sketch]:
    """The first copy, and those whose places differ from its own only on these axes."""

    def place(copy: Copy) -> list[int]:
        return [at for axis, (_, at) in run.headers[copy.rank].axes.items() if axis not in across]

    first = place(copies[0])
    return [copy.sketch for copy in copies if place(copy) == first]
