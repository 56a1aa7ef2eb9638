"""The table of suites, for `docs/stacks.md`."""

from collections.abc import Iterable, Iterator

import stacks
from benchmarks import markdown
from mcore_gradfix.rigs.suites import BASE, SUITES, Suite


def table() -> str:
    header = "Suite", "In `tests/`", "CI runs it whole", "CI runs a part", "Only `make matrix`"
    measured = (suite for suite in SUITES.values() if not suite.not_measured)
    return markdown.table(header, (row for suite in measured for row in _rows(suite)))


def _rows(suite: Suite) -> Iterator[tuple[str, ...]]:
    chosen = stacks.selections_of(suite)
    for each in (each for each in suite.selections if each.tests):
        in_ci = {*each.whole, *each.spot}
        others = [stack for stack in chosen if chosen[stack] is each and stack not in in_ci]
        tests = _quoted(each.tests) + (f", without {_quoted(each.without)}" if each.without else "")
        yield f"`{suite.name}`", tests, *map(_names, (each.whole, each.spot, others))


def _quoted(paths: str) -> str:
    return ", ".join(f"`{path}`" for path in paths.split())


def _names(some: Iterable[str]) -> str:
    return ", ".join(
        stack.removeprefix(f"{BASE}+") + "†" * stacks.needs_python_3_12(stack)
        for stack in sorted(some)
    )
