"""Say which sizes of a layout a wrong factor is made of."""

import itertools
import math
from collections.abc import Mapping


def name_factor(
    factor: float, tolerance: float, sizes: Mapping[str, int], micro_batches: int = 1
) -> str:
    if names := _names_for(factor, tolerance, sizes, micro_batches):
        return f"counted {names} times"
    if names := _names_for(1 / factor, tolerance, sizes, micro_batches):
        return f"divided by {names}"
    return "scaled wrongly"


def _names_for(factor: float, tolerance: float, sizes: Mapping[str, int], batches: int) -> str:
    """The simplest products of the sizes that equal `factor`. Several may."""
    matches = [
        axes
        for axes in subsets([axis for axis, size in sizes.items() if size > 1])
        if math.isclose(math.prod(sizes[a] for a in axes), factor, rel_tol=tolerance)
    ]
    names = [" x ".join(axes) for axes in matches if len(axes) == len(matches[0])]
    if not names and batches > 1 and math.isclose(batches, factor, rel_tol=tolerance):
        return "the number of micro-batches"
    if not names and batches > 1 and (others := _names_for(factor / batches, tolerance, sizes, 1)):
        return f"{others} x the number of micro-batches"
    return " or ".join(names)


def subsets(axes: list[str]) -> list[tuple[str, ...]]:
    """The smallest first."""
    return [c for size in range(len(axes)) for c in itertools.combinations(axes, size + 1)]
