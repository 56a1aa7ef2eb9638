"""Find which patch mends what, by running again with one patch off, or with one alone."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import PatchStatus
from ..compare.rows import Measures
from ..patches import discover


def leaving_out_each(
    statuses: Iterable[PatchStatus], patches: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """For each patch that acted, `apply()`'s arguments with that one off too.

    Leaving one patch out shows its fault alone, where several would blur each other.
    """
    acted = (each.name for each in statuses if each.acts)
    harmless = {patch.name for patch in discover() if patch.acts_on_sound_jobs}
    return {name: _leaving_out(name, patches) for name in acted if name not in harmless}


def _leaving_out(patch: str, patches: Mapping[str, Any]) -> dict[str, Any]:
    others = dict(patches)
    for argument in ("only", "skip", "enable"):
        if (given := patches.get(argument)) is not None:
            others[argument] = set([given] if isinstance(given, str) else given) - {patch}
    return {**others, "skip": {*(others.get("skip") or ()), patch}}


def with_overlaps(
    unpatched: Measures,
    patched: Measures,
    without: Mapping[str, Measures],
    run_alone: Callable[[str], Measures | None],
) -> dict[str, Measures]:
    """Where two patches each mend a fault, leaving one out shows nothing: try each alone."""
    unexplained = [
        name
        for name, found in unpatched.items()
        if not found.ok
        and all(name in run and run[name].ok for run in (patched, *without.values()))
    ]
    explained = dict(without)
    for patch in without if unexplained else ():
        if alone := run_alone(patch):
            mended = {name: unpatched[name] for name in unexplained if alone[name].ok}
            explained[patch] = {**without[patch], **mended}
    return explained
