"""The blocks of docs/benchmarks/peers.md, from the saved results."""

from typing import NamedTuple

from mcore_gradfix.rigs.cases import Case, WholeModel

from .. import markdown, results
from .cases import KNOWN_TO_THE_FIRST_TOOLS, by_process, result_name

_TOOLS = {
    "guard": "Guard",
    "check": "`check`",
    "diff": "`diff`",
    "msprobe": "msprobe",
    "hash check": "Hash check",
    "replica comparison": "Replica comparison",
    "TrainCheck": "TrainCheck",
}


class Row(NamedTuple):
    case: Case
    faulty: dict[str, list[str]]
    sound: dict[str, list[str]]

    @property
    def found(self) -> dict[str, list[str]]:
        """An alarm that the sound job raises too is no find."""
        named = self.faulty.items()
        return {tool: [a for a in of if a not in self.sound.get(tool, ())] for tool, of in named}

    @property
    def is_whole(self) -> bool:
        return isinstance(self.case.rig, WholeModel)

    @property
    def was_known(self) -> bool:
        return self.case.patch in KNOWN_TO_THE_FIRST_TOOLS or self.case.suite.name == "deepspeed"


def saved() -> list[Row]:
    """A new case has no row until the benchmark has run."""
    return [
        Row(case, **figures[case.name])
        for process, cases in by_process().items()
        if (results.FOLDER / f"{result_name(*process)}.json").exists()
        for figures in [results.load(result_name(*process)).figures]
        for case in cases
        if case.name in figures
    ]


def _counts(jobs: list[dict[str, list[str]]]) -> list[str]:
    watched = ([job[tool] for job in jobs if tool in job] for tool in _TOOLS)
    return [f"{sum(map(bool, each))} of {len(each)}" if each else "-" for each in watched]


def summary() -> str:
    rows = saved()
    on_deepspeed = [row for row in rows if row.case.suite.name == "deepspeed"]
    parts = [row for row in rows if not row.is_whole and row not in on_deepspeed]
    groups = {
        "Whole models, known faults": [row for row in rows if row.is_whole and row.was_known],
        "Whole models, later faults": [row for row in rows if row.is_whole and not row.was_known],
        "Other Megatron cases": parts,
        "DeepSpeed": on_deepspeed,
    }
    lines = [
        [f"{name} ({len(of)})", *_counts([r.found for r in of])] for name, of in groups.items()
    ]
    lines.append(["False alarms, with the patch on", *_counts([row.sound for row in rows])])
    first = results.load(result_name(*next(iter(by_process()))))
    tools = ", ".join(f"{n} {first.versions[n]}" for n in ("traincheck", "mindstudio-probe"))
    link = "[JSON](../../benchmarks/results/peers)"
    source = f"<sub>`make bench-peers docs` on {first.hardware}. {tools}. {link}</sub>"
    return f"{markdown.table(['Found', *_TOOLS.values()], lines)}\n\n{source}"


def _mark(row: Row, tool: str) -> str:
    return ("**found**" if row.found[tool] else "missed") + ", false alarm" * bool(row.sound[tool])


def whole_models() -> str:
    lines = (
        [f"`{r.case.name}`", r.case.title, "yes" if r.was_known else "no"]
        + [_mark(r, tool) for tool in _TOOLS]
        for r in saved()
        if r.is_whole
    )
    return markdown.table(["Case", "Job", "Known?", *_TOOLS.values()], lines)


def other_cases() -> str:
    names: dict[str, list[str]] = {}
    for row in (row for row in saved() if not row.is_whole):
        mark = _mark(row, "guard") if row.faulty and row.sound else "saw no step"
        names.setdefault(mark, []).append(f"`{row.case.name}`")
    return markdown.table(
        ["The guard", "Cases"], ((k, ", ".join(v)) for k, v in sorted(names.items()))
    )
