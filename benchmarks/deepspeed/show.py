"""The tables of release against setting, for `docs/deepspeed.md`."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from stacks.deepspeed_releases import COMMON, OTHERS, RELEASES, Setting

from ..markdown import table
from .saved import every_result, has_right_gradients, is_right

T = TypeVar("T")
_RIGHT, _CANNOT_RUN = "right", "cannot run"


def common() -> str:
    header = ("Releases", *(setting.title for setting in COMMON))
    runs = _runs(lambda found: tuple(_cell(found, setting) for setting in COMMON))
    return table(header, ((span, *map(_marked, cells)) for span, cells in runs))


def others() -> str:
    return table(("Setting", "Wrong on"), ((each.title, _wrong_on(each)) for each in OTHERS))


def coverage() -> str:
    found = every_result()
    newest = found[max(found, key=RELEASES.index)]
    versions = ", ".join(f"{n} {v}" for n, v in newest.versions.items() if n != "deepspeed")
    text = f"{len(found)} of the {len(RELEASES)} releases from {RELEASES[0]} on were run."
    if missing := [release for release in RELEASES if release not in found]:
        text += f" These were not, though a range may span them: {', '.join(missing)}."
    link = "[JSON](../benchmarks/results/deepspeed)"
    return f"{text}\n\n<sub>`make bench-deepspeed` on {newest.hardware}. {versions}. {link}</sub>"


def _runs(describe: Callable[[Mapping[str, Any]], T]) -> Iterator[tuple[str, T]]:
    """Neighbouring releases that are described alike."""
    described = {r: describe(each.figures["settings"]) for r, each in every_result().items()}
    for description, (first, *later) in itertools.groupby(described, described.__getitem__):
        yield " to ".join([first, *later[-1:]]), description


def _wrong_on(setting: Setting) -> str:
    runs = _runs(lambda found: _cell(found, setting))
    wrong = (f"{span}: {cell}" for span, cell in runs if cell not in (_RIGHT, _CANNOT_RUN))
    return "; ".join(wrong) or "none"


def _marked(cell: str) -> str:
    return cell if cell in (_RIGHT, _CANNOT_RUN) else f"**{cell}**"


def _cell(found: Mapping[str, Any], setting: Setting) -> str:
    run = found[setting.words]["off"]
    if "error" in run:
        return _CANNOT_RUN
    if has_right_gradients(run):
        return _RIGHT if is_right(run) else "wrong norm"
    *shares, step_before = (round(each, 5) for each in run["shares"])
    if not any(shares):
        return "no update" if not any(run["shares"]) else "all but vanishes"
    counted = [number for number, share in enumerate(shares) if share]
    if len(counted) < len(shares):
        return {(3,): "last only", (0, 3): "first and last only"}.get(tuple(counted), "some lost")
    if len({*shares}) > 1:
        return "wrong"
    if step_before:
        return "never cleared" if shares[0] >= 0.001 else "all but vanishes"
    factor = shares[0]
    if factor < 0.01:
        return "all but vanishes"
    return "wrong" if math.isclose(factor, 1) else f"\N{MULTIPLICATION SIGN}{factor:g}"
