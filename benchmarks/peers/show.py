"""The blocks of docs/benchmarks/peers.md, from the saved results."""

from collections.abc import Iterable
from typing import Any

from .. import markdown, results

Row = dict[str, Any]

_NAME = "peers"
_TOOLS = {
    "guard": "All of its three steps",
    "check": "One check, without importing the stack",
    "hash check": "One call",
    "replica comparison": "One call",
    "TrainCheck": "Sampling three steps, and checking the trace",
}
_HEADINGS = [tool[0].upper() + tool[1:] if tool != "check" else "`check`" for tool in _TOOLS]


def summary() -> str:
    faults, sound = _rows(faulty=True), _rows(faulty=False)
    kinds = {
        "Upstream faults found": [row for row in faults if row["patches_off"]],
        "Planted faults found": [row for row in faults if not row["patches_off"]],
        "False alarms": sound,
    }
    lines = (
        [f"{kind}, of {len(rows)}", *(sum(_alarmed(row, t) for row in rows) for t in _TOOLS)]
        for kind, rows in kinds.items()
    )
    source = markdown.source(results.load(_NAME), _NAME)
    return f"{markdown.table(['', *_HEADINGS], lines)}\n\n{source}"


def faults() -> str:
    lines = (
        [
            ", ".join(f"`{patch}`" for patch in row["patches_off"]) or "None: planted",
            row["fault"],
            row["job"],
            _error(row),
            *_marks(row, "**found**", "missed"),
        ]
        for row in _rows(faulty=True)
    )
    return markdown.table(["Patch that is off", "Fault", "Job", "Error", *_HEADINGS], lines)


def sound_jobs() -> str:
    lines = (
        [row["job"], _error(row), *_marks(row, "**alarm**", "quiet")] for row in _rows(faulty=False)
    )
    return markdown.table(["Job", "Error", *_HEADINGS], lines)


def cost() -> str:
    rows = results.load(_NAME).figures

    def in_steps(seconds: Iterable[float]) -> str:
        ratios = (each / row["step_cpu_seconds"] for each, row in zip(seconds, rows, strict=True))
        return markdown.with_range(results.spread(ratios))

    lines = [
        [heading, what, in_steps(row["tools"][tool]["cpu_seconds"] for row in rows)]
        for heading, (tool, what) in zip(_HEADINGS, _TOOLS.items(), strict=True)
    ]
    learning = in_steps(row["traincheck_learning_cpu_seconds"] for row in rows)
    lines.append(["TrainCheck", "Before that: sampling a sound run, and inference", learning])
    return markdown.table(["Tool", "What is timed", "In training steps: median (range)"], lines)


def _rows(faulty: bool) -> list[Row]:
    return [row for row in results.load(_NAME).figures if bool(row["fault"]) == faulty]


def _alarmed(row: Row, tool: str) -> bool:
    return bool(row["tools"][tool]["alarms"])


def _marks(row: Row, alarm: str, no_alarm: str) -> list[str]:
    return [alarm if _alarmed(row, tool) else no_alarm for tool in _TOOLS]


def _error(row: Row) -> str:
    error = row["error_against_one_rank"]
    return "not comparable" if error is None else f"{error:.2g}"
