"""The table of `docs/benchmarks/generated-jobs.md`, from the saved results."""

from collections import Counter

from .. import markdown, results
from .plan import SEEDS
from .verdict import FAILS, HOLDS


def _saved(stack: str) -> results.Result:
    return results.load(f"generated/{stack}")


def failures() -> list[str]:
    return [
        f"seed {seed} on {stack}: {FAILS[found['kind']]}: {found['why']}"
        for stack in SEEDS
        for seed, found in _saved(stack).figures.items()
        if found["kind"] in FAILS
    ]


def table() -> str:
    kinds = {stack: [each["kind"] for each in _saved(stack).figures.values()] for stack in SEEDS}
    kinds["All"] = [kind for found in kinds.values() for kind in found]
    rows = (
        (stack, len(found), *map(Counter(found).__getitem__, HOLDS), sum(k in FAILS for k in found))
        for stack, found in kinds.items()
    )
    header = ("Stack", "Jobs", *HOLDS.values(), "Breaks the property")
    return markdown.table(header, ([*map(str, row)] for row in rows))


def sources() -> str:
    return "\n\n".join(markdown.source(_saved(stack), f"generated/{stack}") for stack in SEEDS)
