"""The saved figures, read back. It imports no framework."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import stacks
from benchmarks import results
from mcore_gradfix.rigs.cases import Case, Crash
from mcore_gradfix.rigs.catalogue import cases_of
from mcore_gradfix.rigs.suites import SUITES, Suite

MEASURED = [suite for suite in SUITES.values() if cases_of(suite) and not suite.not_measured]


@dataclass(frozen=True)
class Run:
    """One case on one stack, with its patch either off or on."""

    figures: dict[str, Any]
    tolerance: float

    @property
    def crash(self) -> str | None:
        return self.figures.get("crash")

    @property
    def quantities(self) -> list[str]:
        return [name for name in ("gradient", "norm", "loss") if name in self.figures]

    def ratio(self, quantity: str) -> float:
        return float(self.figures[quantity]["ratio"])

    def error(self, quantity: str) -> float:
        return float(self.figures[quantity]["error"])

    def is_off(self, quantity: str) -> bool:
        return not self.error(quantity) <= self.tolerance  # NaN is off

    @property
    def is_right(self) -> bool:
        return not self.crash and not any(map(self.is_off, self.quantities))


@dataclass(frozen=True)
class Pair:
    case: Case
    stack: str
    versions: dict[str, str]
    off: Run
    on: Run
    tp: int | None = None
    """Set for a point of a case's growth."""

    @property
    def cannot_run(self) -> bool:
        """The release turns the case down, whatever the patch."""
        return self.on.crash is not None and self.on.crash == self.off.crash

    @property
    def is_stopped(self) -> bool:
        return Crash(self.on.crash or "").asks_for_an_upgrade

    @property
    def has_fault(self) -> bool:
        return not (self.off.is_right or self.cannot_run)


def result_name(suite: Suite, stack: str) -> str:
    return f"correctness/{suite.name}/{stack}"


def results_of(suite: Suite) -> dict[str, results.Result]:
    """By stack. A new stack has none until the benchmark has run."""
    found = {}
    for stack in stacks.of(suite):
        with contextlib.suppress(FileNotFoundError):
            found[stack] = results.load(result_name(suite, stack))
    return found


def _pairs(suite: Suite, stack: str, result: results.Result) -> Iterator[Pair]:
    for case in cases_of(suite):
        if case.name not in result.figures["cases"]:
            continue  # a new row
        growth = result.figures["growth"].get(case.name, {})
        for tp, found in {None: result.figures["cases"][case.name], **growth}.items():
            off, on = (Run(found[state], result.figures["tolerance"]) for state in ("off", "on"))
            yield Pair(case, stack, result.versions, off, on, int(tp) if tp else None)


def every_pair(*suites: Suite) -> list[Pair]:
    """Of `suites`, or else of all."""
    return [
        pair
        for suite in suites or MEASURED
        for stack, result in results_of(suite).items()
        for pair in _pairs(suite, stack, result)
    ]


def growth() -> dict[str, list[Pair]]:
    """For each case that grows, a pair for each TP size."""
    found: dict[str, list[Pair]] = {}
    for pair in every_pair():
        if pair.tp:
            found.setdefault(pair.case.name, []).append(pair)
    return found
