"""The pieces that the tables in the docs are made of."""

from collections.abc import Iterable, Mapping, Sequence

from .results import Result


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (f"| {' | '.join(_cell(cell) for cell in row)} |" for row in (header, *rows))
    return "\n".join((next(lines), "|---" * len(header) + "|", *lines))


def with_range(spread: Mapping[str, float], style: str = ".2f") -> str:
    return f"{spread['median']:{style}} ({spread['low']:{style}} to {spread['high']:{style}})"


def source(result: Result, name: str | None = None) -> str:
    """The line under a table, on `docs/benchmarks.md`. It links to the result `name`."""
    versions = ", ".join(f"{package} {version}" for package, version in result.versions.items())
    link = f" [JSON](../benchmarks/results/{name}.json)" if name else ""
    return f"<sub>`{result.command}` on {result.hardware}. {versions}.{link}</sub>"


def _cell(value: object) -> str:
    return " ".join(str(value).split()).replace("|", r"\|")
