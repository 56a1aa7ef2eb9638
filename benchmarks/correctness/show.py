"""The generated blocks of `docs/benchmarks/correctness.md`. It imports no framework."""

import itertools
import math
from collections.abc import Iterator, Sequence

from benchmarks import markdown, results
from mcore_gradfix.rigs.catalogue import CASES, cases_of
from mcore_gradfix.rigs.catalogue.common import TP_SIZES
from mcore_gradfix.rigs.suites import (
    BRIDGE,
    CORE,
    DEEPSPEED,
    ENGINE,
    GEMMA4,
    MEGATRON_BRIDGE,
    SWIFT,
    TRAINER,
    VERL,
    Suite,
)

from . import saved
from .saved import MEASURED, ULYSSES_STEPS, Pair, Run
from .verdict import wrong_when_on

_HALF_A_DIGIT = 0.0005
_STEPS_SHOWN = (1, 2, 50, 100)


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
        f"relative error of any gradient, norm, loss or update is {largest:.1e}."
    )


def headline() -> list[tuple[str, str]]:
    ran, wrong_off, wrong_on, largest = _tally()
    return [
        (
            f"Wrong or crashing, of {len(ran)} runs of a fault's case on a pinned stack",
            f"{wrong_off} with its patch off; {wrong_on} with it on, but {_stopped(ran)} stopped, "
            f"errors up to {largest:.1e}",
        )
    ]


def bridge() -> str:
    return _cases(BRIDGE, GEMMA4)


def core() -> str:
    return _cases(CORE)


def engine() -> str:
    return _cases(ENGINE)


def ms_swift() -> str:
    return _cases(SWIFT)


def megatron_bridge() -> str:
    return _cases(MEGATRON_BRIDGE)


def verl() -> str:
    return _cases(VERL)


def deepspeed() -> str:
    return _cases(DEEPSPEED)


def trainer() -> str:
    return _cases(TRAINER)


def not_measured() -> str:
    rows = {f"`{case.patch}`": why for case in CASES if (why := case.suite.not_measured)}
    return markdown.table(("Patch", "Why"), rows.items())


def growth() -> str:
    def rows() -> Iterator[list[str]]:
        for name, pairs in saved.growth().items():
            for label, quantity in ((f"`{name}`", "gradient"), ("", "norm")):
                off = (_cell(pair.off, quantity) for pair in pairs)
                on = dict.fromkeys(_patched_cell(pair.on, quantity) for pair in pairs)
                yield [label, quantity.capitalize(), *off, ", ".join(on)]

    sizes = (f"Off, TP={tp}" for tp in TP_SIZES)
    return markdown.table(("Patch", "Ratio of", *sizes, "On, each TP"), rows())


def ulysses_steps() -> str:
    result = results.load(ULYSSES_STEPS)

    def row(curve: str, label: str) -> list[str]:
        ratios = saved.ulysses_ratios(curve)
        norms = (f"{result.figures[curve][step - 1]:.3f}" for step in _STEPS_SHOWN)
        return [label, *norms, f"{min(ratios):.4f} to {max(ratios):.4f}"]

    header = ("Gradient norm", *(f"Step {step}" for step in _STEPS_SHOWN), "Over ZeRO-1, all steps")
    labels = {"reference": "ZeRO-1", "off": "ZeRO-0", "on": "ZeRO-0, patched"}
    table = markdown.table(header, itertools.starmap(row, labels.items()))
    return f"{table}\n\n{markdown.source(result, ULYSSES_STEPS)}"


def sources() -> str:
    rows, hardware = [], set()
    for suite in MEASURED:
        found = {saved.result_name(suite, s): each for s, each in saved.results_of(suite).items()}
        links = (
            f"[{_release(suite, result.versions)}](../../benchmarks/results/{name}.json)"
            for name, result in found.items()
        )
        versions = (pin for result in found.values() for pin in result.versions.items())
        others = dict.fromkeys(f"{p} {v}" for p, v in versions if p not in suite.packages)
        stacks = f"{' / '.join(suite.packages)}: {', '.join(links)}"
        rows.append((f"`{suite.name}`", stacks, ", ".join(others)))
        hardware |= {result.hardware for result in found.values()}
    table = markdown.table(("Suite", "Its stacks, each linked to its JSON", "With"), rows)
    return f"{table}\n\nMeasured on {' and on '.join(sorted(hardware))}."


def _cases(*suites: Suite) -> str:
    header = ("Patch", "Case", " / ".join(suites[0].packages))
    figures = ("Off: gradient", "Off: norm", "On: gradient", "On: norm", "Other releases")
    rows, last_patch = [], None
    for suite in suites:
        pairs = [pair for pair in saved.every_pair(suite) if not pair.tp]
        for case in cases_of(suite):
            titles = [f"`{case.patch}`" if case.patch != last_patch else "", case.title]
            for cells in case_rows(suite, [pair for pair in pairs if pair.case == case]):
                rows.append([*titles, *cells])
                titles, last_patch = ["", ""], case.patch
    has_others = any(row[-1] for row in rows)
    columns = slice(None) if has_others else slice(-1)
    return markdown.table((*header, *figures)[columns], (row[columns] for row in rows))


def case_rows(suite: Suite, pairs: Sequence[Pair]) -> Iterator[list[str]]:
    """A row for each distinct result. Releases with nothing to show are listed in the first."""
    if not pairs:
        yield ["Not measured yet", *[""] * 5]
        return
    by_result: dict[tuple[str, ...], list[Pair]] = {}
    others: dict[str, list[Pair]] = {}
    for pair in pairs:
        if pair.cannot_run:
            others.setdefault("Cannot run it", []).append(pair)
        elif pair.off.is_right and pair.on.is_right:
            others.setdefault("Right off and on", []).append(pair)
        else:
            off = _cell(pair.off, "gradient"), _cell(pair.off, "norm")
            on = _patched_cell(pair.on, "gradient"), _patched_cell(pair.on, "norm")
            by_result.setdefault((*off, *on), []).append(pair)

    def releases(some: Sequence[Pair]) -> str:
        names = (_release(suite, pair.versions) for pair in some)
        return "All" if len(some) == len(pairs) else ", ".join(names)

    rest = ". ".join(f"{what}: {releases(some)}" for what, some in others.items())
    for cells, some in (by_result or {("",) * 4: []}).items():
        yield [releases(some), *cells, rest]
        rest = ""


def _release(suite: Suite, versions: dict[str, str]) -> str:
    return "/".join(versions[package] for package in suite.packages)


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
