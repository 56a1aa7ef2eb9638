"""The generated blocks of `docs/benchmarks.md`. It imports no framework."""

import math
from collections.abc import Iterator

from benchmarks import markdown
from mcore_gradfix.rigs.catalogue.common import TP_SIZES

from . import saved
from .saved import MEASURED, Pair, Run
from .verdict import wrong_when_on

_HALF_A_DIGIT = 0.0005


def _tally() -> tuple[list[Pair], int, int, float]:
    """The results, how many are wrong with the patch off and on, and the largest error with it."""
    ran = [pair for pair in saved.every_pair() if not pair.tp and not pair.cannot_run]
    largest = max(pair.on.error(name) for pair in ran for name in pair.on.quantities)
    return ran, sum(pair.has_fault for pair in ran), len([*wrong_when_on(ran)]), largest


def _stopped(ran: list[Pair]) -> int:
    return sum(pair.is_stopped for pair in ran)


def summary() -> str:
    ran, wrong_off, wrong_on, largest = _tally()
    return (
        f"{len({pair.case.patch for pair in ran})} patches have {len(ran)} results, each of one "
        f"case on one stack. With the patch off, {wrong_off} are wrong or crash. With it on, "
        f"{wrong_on} are wrong, and {_stopped(ran)} are stopped for an upgrade. The largest "
        f"relative error of any gradient, norm, loss or update is {largest:.1e}.\n\n{_sources()}"
    )


def headline() -> list[tuple[str, str]]:
    ran, wrong_off, wrong_on, _ = _tally()
    return [
        (
            f"Wrong or crashing, of {len(ran):,} runs of a fault's case on a pinned stack",
            f"{wrong_off} unpatched; {wrong_on} patched, and {_stopped(ran)} stopped",
        )
    ]


def growth() -> str:
    def rows() -> Iterator[list[str]]:
        for name, pairs in saved.growth().items():
            for label, quantity in ((f"`{name}`", "gradient"), ("", "norm")):
                off = (_cell(pair.off, quantity) for pair in pairs)
                on = dict.fromkeys(_patched_cell(pair.on, quantity) for pair in pairs)
                yield [label, quantity.capitalize(), *off, ", ".join(on)]

    sizes = (f"Off, TP={tp}" for tp in TP_SIZES)
    return markdown.table(("Patch", "Ratio of", *sizes, "On, each TP"), rows())


def _sources() -> str:
    hardware = {each.hardware for suite in MEASURED for each in saved.results_of(suite).values()}
    link = "[JSON](../benchmarks/results/correctness), with each case's figures and versions"
    return f"<sub>`make bench-correctness` on {' and on '.join(sorted(hardware))}. {link}</sub>"


def _cell(run: Run, quantity: str) -> str:
    if run.crash:
        return f"**Crashes:** `{run.crash}`" if quantity == "gradient" else ""
    ratio, error = run.ratio(quantity), run.error(quantity)
    if math.isnan(ratio):
        return "**NaN**"
    if not run.is_off(quantity):
        return f"{ratio:.3f}"
    ratio_tells_all = abs(ratio - 1) >= max(error - _HALF_A_DIGIT, _HALF_A_DIGIT)
    return f"**{ratio:.3f}**" if ratio_tells_all else f"**{ratio:.3f}** (error {error:.2g})"


def _patched_cell(run: Run, quantity: str) -> str:
    return _cell(run, quantity) if run.is_right else f"WRONG {_cell(run, quantity)}"
