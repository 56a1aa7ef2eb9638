"""The table of suites, for `docs/stacks.md`."""

from collections.abc import Iterable

import stacks
from benchmarks import markdown
from mcore_gradfix.rigs.suites import BASE, SUITES, Suite


def table() -> str:
    header = "Tests", "CI runs them whole", "CI runs a part", "Only `make matrix`"
    measured = (suite for suite in SUITES.values() if not suite.not_measured)
    return markdown.table(header, map(_row, measured))


def _row(suite: Suite) -> tuple[str, ...]:
    whole = {stack for each in suite.selections for stack in each.whole}
    spot = {stack for each in suite.selections for stack in each.spot}
    tested = {stack for stack, each in stacks.selections_of(suite).items() if each.tests}
    return f"`{suite.name}`", *map(_names, (whole, spot, tested - whole - spot))


def _names(some: Iterable[str]) -> str:
    return ", ".join(
        stack.removeprefix(f"{BASE}+") + "†" * stacks.needs_python_3_12(stack)
        for stack in sorted(some)
    )
