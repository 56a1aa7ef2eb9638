"""Read the saved runs, and judge the patched ones."""

from typing import Any

from mcore_gradfix.compare.difference import TOLERANCE

from .. import results
from .cases import ONE_RANK, PATCHED

Figures = dict[str, Any]

SNAPSHOT_EVERY = 10


def load(case: str) -> Figures:
    figures: Figures = results.load(f"training/{case}").figures
    return figures


def problems(figures: Figures) -> list[str]:
    """Later norms are not judged, since training magnifies rounding."""
    found = []
    for number, runs in enumerate(figures["seeds"]):
        if any(runs[PATCHED]["drift"]):
            found.append(f"patched replicas differ with seed {number}")
        if not abs(runs[PATCHED]["norm"][0] / runs[ONE_RANK]["norm"][0] - 1) <= TOLERANCE:
            found.append(f"the first patched norm is not one rank's with seed {number}")
    return found
