"""The results as one table, or as JSON."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..compare.output import TURN_ON, as_json, labelled, printable, what_next
from ..harness import accelerator
from .machine import Machine
from .results import CaseResult, Measured

SCHEMA_VERSION = 1
_WORDS = {
    "fixed": "fixed",
    "no_fault": "no fault here",
    "wrong": "WRONG",
    "not_run": "not run",
    "absent": "not in your release",
}
_ENDINGS = {
    "passed": "PASSED: with the patches on, no case is silently wrong.",
    "failed": "FAILED: a patched case is wrong.",
    "not_judged": "NOT JUDGED: not every case could run.",
}


@dataclass(frozen=True)
class SelftestReport:
    machine: Machine
    versions: Mapping[str, str]
    results: Sequence[CaseResult]

    @property
    def verdict(self) -> str:
        found = {*map(_kind, self.results)} - {"absent"}
        if "wrong" in found:
            return "failed"
        return "passed" if found and "not_run" not in found else "not_judged"

    @property
    def next_step(self) -> str:
        if self.verdict == "passed":
            return TURN_ON
        kind = "wrong" if self.verdict == "failed" else "not_run"
        names = " ".join(dict.fromkeys(r.case.patch for r in self.results if _kind(r) == kind))
        if not names:
            return "your releases have nothing that these cases test. Run: mcore-gradfix selftest"
        if kind == "wrong":
            return (
                f"report this to us, with the output of: mcore-gradfix selftest --verbose {names}"
            )
        return f"mend the cause above. To see all of it: mcore-gradfix selftest --verbose {names}"

    @property
    def _tolerance(self) -> float:
        return accelerator.tolerance(self.machine.device)

    def __str__(self) -> str:
        counts: Counter[str] = Counter(map(_kind, self.results))
        tally = ", ".join(f"{counts[key]} {words}" for key, words in _WORDS.items() if counts[key])
        devices = dict.fromkeys(each.device for each in self.results)
        limits = " and ".join(f"{accelerator.tolerance(each):g} on {each}" for each in devices)
        lines = (
            *labelled("Versions", ", ".join(map("==".join, self.versions.items()))),
            *labelled("Hardware", str(self.machine)),
            f"Figures   the largest relative error on any rank; ! is above {limits}",
            "",
            *_table(self.results),
            *_notes(self.results),
            "",
            f"{_ENDINGS[self.verdict]} Of {len(self.results)}: {tally}.",
            *what_next(self.next_step),
        )
        return "\n".join(map(printable, lines))

    def to_json(self) -> str:
        return document(
            self.verdict,
            versions=self.versions,
            hardware=dataclasses.asdict(self.machine),
            tolerance=self._tolerance,
            cases=[*map(_for_json, self.results)],
            next_step=self.next_step,
        )


def document(verdict: str, **fields: Any) -> str:
    return as_json({"schema_version": SCHEMA_VERSION, "verdict": verdict, **fields})


def _kind(result: CaseResult) -> str:
    return result.verdict if result.applies else "absent"


def _table(results: Sequence[CaseResult]) -> list[str]:
    rows = [("Case", "Suite", "Layout", "Ran on", "Patch off", "Patch on", "Result")]
    for each in results:
        case, figures = each.case, (each.device, _cell(each.off), _cell(each.on))
        rows.append((case.name, case.suite.name, str(case.layout), *figures, _WORDS[_kind(each)]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(run: Measured | None) -> str:
    if run is None:
        return "-"
    return f"{'crash' if run.crash else f'{run.error:.1e}'}{'' if run.ok else ' !'}"


def _notes(results: Sequence[CaseResult]) -> list[str]:
    cases: dict[str, list[str]] = {}
    for result in results:
        why = result.why
        if result.verdict == "wrong" and (on := result.on):
            why = on.crash or f"{on.worst} has {on.ratio:.3f} times its size in the reference"
        if why:
            cases.setdefault(f"{_WORDS[_kind(result)]}: {why}", []).append(result.case.name)
    blocks = (("", ", ".join(names), *labelled("", why)) for why, names in cases.items())
    return [line for block in blocks for line in block]


def _for_json(result: CaseResult) -> dict[str, Any]:
    case = result.case
    return {
        "case": case.name,
        "patch": case.patch,
        "suite": case.suite.name,
        "layout": dataclasses.asdict(case.layout),
        "device": result.device,
        "tolerance": accelerator.tolerance(result.device),
        "verdict": result.verdict,
        "off": result.off and dataclasses.asdict(result.off),
        "on": result.on and dataclasses.asdict(result.on),
        "why": result.why,
        "applies": result.applies,
    }
