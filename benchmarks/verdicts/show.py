"""The blocks of `docs/benchmarks.md`, from the saved results."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

from ..markdown import source, table
from ..results import load

_VERDICTS = ("matches", "not_judged", "differs")
_EXIT_CODES = "0 / 2 / 1"


def _rows(name: str) -> list[Any]:
    return list(load("verdicts").figures[name])


def _by(rows: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _tally(verdicts: Iterable[str]) -> str:
    counts = Counter(verdicts)
    return " / ".join(str(counts[each]) for each in _VERDICTS)


def _block(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return f"{table(header, rows)}\n\n{source(load('verdicts'), 'verdicts')}"


def sound() -> str:
    def line(job: str, rows: list[Any]) -> list[str]:
        bounds = zip(
            *(row["bounds"] for row in rows if row["with_floor"] == "matches"), strict=True
        )
        verdicts = (_tally(row[key] for row in rows) for key in ("with_floor", "without_floor"))
        return [job, *verdicts, *(f"{median(each):.3f}" if job != "All" else "" for each in bounds)]

    groups = {**_by(_rows("sound"), lambda row: row["job"]), "All": _rows("sound")}
    header = ("Job", f"With the floor: {_EXIT_CODES}", f"Without: {_EXIT_CODES}")
    bounds = ("Bound on the loss", "On one kind", "On the typical tensor")
    return _block((*header, *bounds), (line(*each) for each in groups.items()))


def _kinds(row: Any) -> list[str]:
    missed = [*row["kinds_not_found"].values()]
    return missed + ["differs"] * (row["kinds"] - len(missed))


def small_factors() -> str:
    in_bf16 = (row for row in _rows("sound") if "bf16" in row["job"])
    lines = (
        (
            job,
            _tally(each for row in rows for each in row["loss_1.02"]),
            _tally(each for row in rows for each in _kinds(row)),
            _tally(row["loss_1.05_without_floor"] for row in rows),
        )
        for job, rows in _by(in_bf16, lambda row: row["job"]).items()
    )
    faults = ("1.02 or 1/1.02 on the loss", "1.1 on one kind", "1.05 on the loss, with no floor")
    return table((f"Job: {_EXIT_CODES}", *faults), lines)


def _setting(row: Any) -> str:
    model, _, dtype = row["job"].split(", ")
    return "fp32" if dtype == "fp32" else f"{model}, bf16{', floor' * row['has_floor']}"


def faults() -> str:
    def cell(rows: list[Any]) -> str:
        return " / ".join(str(sum(row.get(each, 0) for row in rows)) for each in _VERDICTS)

    settings = sorted({*map(_setting, _rows("faults"))}, key=lambda s: (s != "fp32", s[0] < "a", s))
    lines = (
        (
            fault.capitalize(),
            *(cell(_by(rows, _setting)[each]) for each in settings),
            sum(row.get("missed", 0) for row in rows),
        )
        for fault, rows in _by(_rows("faults"), lambda row: row["fault"]).items()
    )
    return table((f"Fault: {_EXIT_CODES}", *settings, "Exit 0 past the bound"), lines)


def headline() -> list[tuple[str, str]]:
    planted = [row for row in _rows("faults") if row["fault"] != "none"]
    count = sum(row.get(each, 0) for row in planted for each in _VERDICTS)
    verdicts = Counter(row["with_floor"] for row in _rows("sound"))
    return [
        (
            f"`diff` on {verdicts.total()} sound pairs with a noise floor, most of them in bf16",
            f"{verdicts['differs']} blamed, and {verdicts['not_judged']} not judged",
        ),
        (
            f"`diff` on {count:,} planted faults: a match, though larger than its stated bound",
            str(sum(row.get("missed", 0) for row in planted)),
        ),
    ]
