"""The saved figures, read back. It imports no framework."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import results

from .catalogue import SUITES, ULYSSES_STEPS, Case, Suite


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
    def has_fault(self) -> bool:
        return not (self.off.is_right or self.cannot_run)


def pairs(suite: Suite, stack: str) -> Iterator[Pair]:
    result = results.load(suite.result(stack))
    for case in suite.cases:
        growth = result.figures["growth"].get(case.name, {})
        for tp, found in {None: result.figures["cases"][case.name], **growth}.items():
            off, on = (Run(found[state], result.figures["tolerance"]) for state in ("off", "on"))
            yield Pair(case, stack, result.versions, off, on, int(tp) if tp else None)


def every_pair(*suites: Suite) -> list[Pair]:
    """Of `suites`, or else of all."""
    return [p for s in suites or SUITES.values() for stack in s.stacks for p in pairs(s, stack)]


def growth() -> dict[str, list[Pair]]:
    """For each case that grows, a pair for each TP size."""
    found: dict[str, list[Pair]] = {}
    for pair in every_pair():
        if pair.tp:
            found.setdefault(pair.case.name, []).append(pair)
    return found


def ulysses_ratios(curve: str) -> list[float]:
    """A curve's norm over ZeRO-1's, at each step."""
    curves = results.load(ULYSSES_STEPS).figures
    return [norm / right for norm, right in zip(curves[curve], curves["reference"], strict=True)]
