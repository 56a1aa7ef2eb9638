"""Which of several differences to report. It imports no framework but torch."""

from collections.abc import Iterable

from mcore_gradfix.check.difference import Difference


def badness(found: Difference) -> tuple[bool, float]:
    """A NaN compares with nothing, so being off comes first."""
    return found.is_off, found.error


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=badness)
