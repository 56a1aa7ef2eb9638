"""The tables of `docs/benchmarks.md`, from the saved results."""

from collections.abc import Callable
from typing import Any

from mcore_gradfix.rigs.models import ALL_MODELS

from .. import markdown, results
from . import saved
from .cases import CASES, CLIP, CONTROL, ONE_RANK, PATCHED, UNPATCHED

Run = dict[str, Any]


def _over_seeds(case: str, run: str, figure: Callable[[Run, Run], float], style: str) -> str:
    """`figure` is given the run, and the one on one rank with the same seed."""
    seeds = saved.load(case)["seeds"]
    found = results.spread(figure(seed[run], seed[ONE_RANK]) for seed in seeds)
    is_one_value = f"{found['low']:{style}}" == f"{found['high']:{style}}"
    return f"{found['median']:{style}}" if is_one_value else markdown.with_range(found, style)


def outcomes() -> str:
    columns: dict[str, tuple[Callable[[Run, Run], float], str]] = {
        "Held-out loss, above one rank's": (lambda r, one: r["held_out"] - one["held_out"], "+.4f"),
        "Norm over one rank's": (lambda r, one: sum(r["norm"]) / sum(one["norm"]), ".2f"),
        "Steps clipped": (lambda r, _: sum(norm > CLIP for norm in r["norm"]), ".0f"),
        "Drift": (lambda r, _: r["drift"][-1], ".2f"),
        "Distance": (lambda r, _: r["distance"][-1], ".1e"),
    }
    rows = (
        (
            case.title if run == UNPATCHED else "",
            run.title(),
            *(_over_seeds(name, run, *column) for column in columns.values()),
        )
        for name, case in CASES.items()
        for run in (UNPATCHED, PATCHED, CONTROL)
    )
    return markdown.table(("Case", "Run", *columns), rows)


def headline() -> list[tuple[str, str]]:
    def excess(run: str) -> str:
        seeds = saved.load("moe-ep1")["seeds"]
        gaps = (seed[run]["held_out"] - seed[ONE_RANK]["held_out"] for seed in seeds)
        return f"{abs(results.spread(gaps)['median']):.3f} {run}"

    what = "Held-out loss of MoE at EP=1, apart from one rank's"
    return [(what, f"{excess(UNPATCHED)}; {excess(PATCHED)}")]


def cases() -> str:
    rows = (
        (
            case.title,
            f"`{ALL_MODELS[case.model].model_type}`",
            case.layout,
            f"{figures['parameters']:,}",
            f"{case.learning_rate:g}",
            f"{len(figures['seeds'])} x {len(figures['seeds'][0][ONE_RANK]['loss'])}",
            f"{figures['held_out_before']:.3f}",
            _over_seeds(name, ONE_RANK, lambda run, _: run["held_out"], ".3f"),
            f"[JSON](../benchmarks/results/training/{name}.json)",
        )
        for name, case in CASES.items()
        for figures in [saved.load(name)]
    )
    header = ("Case", "Model type", "Layout", "Parameters", "Peak rate", "Seeds x steps")
    table = markdown.table((*header, "Held-out loss: before", "After, on one rank", ""), rows)
    sources = dict.fromkeys(markdown.source(results.load(f"training/{name}")) for name in CASES)
    return "\n\n".join((table, *sources))
