"""The table of `docs/benchmarks.md`, from the saved results."""

from collections import Counter

from .. import markdown, results
from .plan import PARTS
from .verdict import FAILS, HOLDS


def _saved(kind: str, stack: str) -> results.Result:
    return results.load(f"generated/{kind}/{stack}")


def failures() -> list[str]:
    return [
        f"seed {seed} on {stack}: {FAILS[found['kind']]}: {found['why']}"
        for kind, stack in PARTS
        for seed, found in _saved(kind, stack).figures.items()
        if found["kind"] in FAILS
    ]


def table() -> str:
    def row(kind: str, stack: str) -> tuple[object, ...]:
        found = Counter(each["kind"] for each in _saved(kind, stack).figures.values())
        counts = (*(found[each] for each in HOLDS), sum(found[each] for each in FAILS))
        return kind.capitalize(), stack, found.total(), *counts

    header = ("Judged", "Stack", "Jobs", *HOLDS.values(), "Breaks the property")
    hardware, link = _saved(*PARTS[0]).hardware, "[JSON](../benchmarks/results/generated)"
    source = f"<sub>`make bench-generated` on {hardware}. {link}</sub>"
    return f"{markdown.table(header, (row(*each) for each in PARTS))}\n\n{source}"
