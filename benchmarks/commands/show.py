"""The tables of `docs/benchmarks/commands.md`, from the saved results."""

from typing import Any

from .. import markdown, results
from .plan import STACKS, Job, jobs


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


def table() -> str:
    saved = [verdicts(stack) for stack in STACKS]

    def row(job: Job) -> tuple[str, ...]:
        layout = ", ".join(filter(None, (job.tp, job.pp, job.cp, job.ep))) or "DP"
        trainer = f"{job.trainer}, `{job.option}`" if job.option else job.trainer
        return trainer, *job[1:4], layout, *(_cell(each[job.name]) for each in saved)

    header = ("Trainer", "Model", "Tuning", "Batches", "Layout", *STACKS.values())
    return markdown.table(header, map(row, jobs()))


def _cell(found: dict[str, Any]) -> str:
    if "error" in found:
        return "[no verdict](#jobs-without-a-verdict)"
    patches = ", ".join(f"`{patch}`" for patch in found["fixed_by"])
    return (
        "**differs**"
        if found["still_wrong"]
        else patches or ("mended" if found["affected"] else "✓")
    )


def sources() -> str:
    names = (f"commands/{stack}" for stack in STACKS)
    return "\n\n".join(markdown.source(results.load(name), name) for name in names)
