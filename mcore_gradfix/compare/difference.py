"""How far one quantity is from its one-rank value."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

TOLERANCE = 1e-4
"""The relative error allowed in fp32, for each tensor on each rank."""


@dataclass(frozen=True)
class Difference:
    """One quantity, on the rank where it is furthest from the one-rank run."""

    ratio: float
    """Its norm over the one-rank norm."""
    error: float
    """The norm of the difference over the one-rank norm."""

    @classmethod
    def between(cls, value: Tensor | float, reference: Tensor | float) -> "Difference":
        size, scale, gap = (_norm(x) for x in (value, reference, value - reference))
        if scale == 0:
            return cls(1.0, 0.0) if size == 0 else cls(float("inf"), float("inf"))
        return cls(size / scale, gap / scale)

    @property
    def is_off(self) -> bool:
        return not self.error <= TOLERANCE  # NaN is off

    @property
    def is_a_multiple(self) -> bool:
        """Whether the ratio explains all the error. A partial gradient points elsewhere too."""
        return abs(abs(self.ratio - 1) - self.error) <= TOLERANCE * max(self.ratio, 1)


def _norm(value: Tensor | float) -> float:
    return float(value.double().norm()) if isinstance(value, Tensor) else abs(value)


def badness(found: Difference) -> tuple[bool, float]:
    """A NaN compares with nothing, so being off comes first."""
    return found.is_off, found.error


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=badness)
