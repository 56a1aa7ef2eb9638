"""The tables of `docs/benchmarks.md`, from the saved results."""

from typing import Any

from .. import markdown, results
from .plan import STACKS, jobs


def verdicts(stack: str) -> dict[str, Any]:
    return dict(results.load(f"commands/{stack}").figures)


def summary() -> str:
    def row(stack: str) -> tuple[str, ...]:
        judged = [each for each in verdicts(stack).values() if "error" not in each]
        wrong = (sum(bool(each[key]) for each in judged) for key in ("affected", "still_wrong"))
        versions = results.load(f"commands/{stack}").versions
        releases = (f"{p} {versions[p]}" for p in ("ms-swift", "mcore-bridge", "megatron-core"))
        return STACKS[stack], ", ".join(releases), *map(str, (len(jobs()), len(judged), *wrong))

    header = ("Stack", "Releases", "Jobs", "With a verdict", "Wrong unpatched", "Wrong patched")
    return markdown.table(header, map(row, STACKS))


def sources() -> str:
    names = (f"commands/{stack}" for stack in STACKS)
    return "\n\n".join(markdown.source(results.load(name), name) for name in names)
