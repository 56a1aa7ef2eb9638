"""The arithmetic of fingerprints: adding them, scaling them, and the distance between two."""

import cmath
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..record.file import BUCKETS, FREQUENCIES

_SLIGHT, _SURE = 0.05, 4
_FEW = 8  # of the buckets. A dense gradient fills about 21


class Sketch(NamedTuple):
    """Of a gradient, or of some of its elements."""

    squares: float | None
    """Their sum. It is not known of a gradient that ranks had yet to add up."""
    buckets: Sequence[float]
    spectrum: Sequence[complex] | None
    """Only where the weights are constant."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sketch":
        waves = values[1 + BUCKETS :]
        spectrum = [*map(complex, waves[::2], waves[1::2])] or None
        return cls(values[0] ** 2, values[1 : 1 + BUCKETS], spectrum)

    @property
    def norm(self) -> float:
        return math.hypot(*self.buckets) if self.squares is None else math.sqrt(self.squares)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm + sum(self.buckets))

    def repeated(self, times: float) -> "Sketch":
        """As if each element were there that many times."""
        return Sketch(
            self.squares and self.squares * times,
            [each * times for each in self.buckets],
            self.spectrum and [each * times for each in self.spectrum],
        )

    def scaled(self, factor: float) -> "Sketch":
        """As if each element were multiplied by `factor`, which is not zero."""
        turns = (factor * cmath.exp(1j * f * math.log(abs(factor))) for f in FREQUENCIES)
        return Sketch(
            self.squares and self.squares * factor**2,
            [each * factor for each in self.buckets],
            self.spectrum
            and [each * turn for each, turn in zip(self.spectrum, turns, strict=True)],
        )


def joined(parts: Iterable[Sketch]) -> Sketch:
    """Of all the parts' elements side by side."""
    squares, buckets, spectra = zip(*parts, strict=True)
    if len(squares) == 1:
        return Sketch(*squares, *buckets, *spectra)
    return Sketch(
        None if None in squares else sum(squares),
        [*map(sum, zip(*buckets, strict=True))],
        None if None in spectra else [*map(sum, zip(*spectra, strict=True))],
    )


def added(addends: Iterable[Sketch]) -> Sketch:
    """Of the sum of gradients of the same weights. Only the buckets are linear."""
    return Sketch(None, joined(addends).buckets, None)


def ratio(found: Sketch, reference: Sketch) -> float:
    """Of the norms. It is exact, unless a sum of squares is not known."""
    if found.squares is None or reference.squares is None:
        size, scale = math.hypot(*found.buckets), math.hypot(*reference.buckets)
    else:
        size, scale = found.norm, reference.norm
    return size / scale if scale else math.inf if size else 1.0


def error(found: Sketch, reference: Sketch) -> float:
    """An estimate of the norm of the difference, over the reference's norm."""
    gaps, sizes = [math.dist(found.buckets, reference.buckets)], [math.hypot(*reference.buckets)]
    if found.spectrum and reference.spectrum:
        for ours, theirs, f in zip(found.spectrum, reference.spectrum, FREQUENCIES, strict=True):
            gain = math.hypot(1, f)  # of a small change in an element
            gaps.append(abs(ours - theirs) / gain)
            sizes.append(abs(theirs) / gain)
    gap, size = (math.hypot(*each) / math.sqrt(len(each)) for each in (gaps, sizes))
    # Elements that share an address and a sign add up, and so does their rounding.
    scale = max(size, reference.norm)
    estimate = gap / scale if scale else math.inf if found.norm else 0.0
    is_exact = found.squares is not None and reference.squares is not None
    return max(estimate, abs(ratio(found, reference) - 1)) if is_exact else estimate


class Distance(NamedTuple):
    """From a reference: its multiple that has the same norm, and what is left beside that.

    The factor is the geometric mean of the projections of each on the other. One projection alone
    is short by half the square of the turn, even between two sound runs.
    """

    factor: float
    turn: float
    """The distance between the two at a norm of 1, after any change of sign."""
    is_sign_known: bool = True

    @property
    def off(self) -> float:
        """The logarithm of the factor's size."""
        return math.log(abs(self.factor)) if self.factor else -math.inf

    @property
    def error(self) -> float:
        """The norm of the difference, over the reference's norm."""
        if not math.isfinite(self.factor):
            return math.inf
        return math.sqrt(max(0.0, (self.factor - 1) ** 2 + self.factor * self.turn**2))


def distance(found: Sketch, reference: Sketch) -> Distance:
    size = ratio(found, reference)
    if not 0 < size < math.inf:
        return Distance(size, 0.0)
    is_exact = found.squares is not None and reference.squares is not None
    # All that is known of a constant's partial sums is one number, which may nearly cancel.
    if not is_exact and is_one_number(reference) and (gap := error(found, reference)) < _SLIGHT:
        return Distance(1.0, gap)
    same, opposite = (error(found, reference.scaled(each)) for each in (size, -size))
    # A constant's few sums may all be small, so that noise alone can flip them.
    if opposite * (_SURE if is_one_number(reference) else 1) < same:
        return Distance(-size, opposite)
    return Distance(size, same, 1.5 * same <= opposite or not is_one_number(reference))


def is_one_number(sketch: Sketch) -> bool:
    return sum(map(bool, sketch.buckets)) < 2


def is_concentrated(sketch: Sketch) -> bool:
    """Whether a few elements may make up the norm, so that their rounding looks like a factor."""
    length = math.hypot(*sketch.buckets)
    return not length or sum((each / length) ** 4 for each in sketch.buckets) > 1 / _FEW
