"""Run one part of a check on fresh ranks, and turn a crash into one clear message."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .. import PatchStatus, apply, revert
from ..cpu import RankError, run_ranks
from ..harness.output import silence
from ..launch.variables import NAME_LISTS
from ..patches import discover
from .errors import CheckError
from .options import RunOptions

T = TypeVar("T")

_FRAME = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+), in .+\n(?:    .*\n)*', re.M)
# Frames that hand a call on as it came, so that the fault is their caller's.
_PASSES_ON = re.compile(
    r"/torch/|mcore_gradfix/cpu/device\.py|\b(wrapped|hook\.wrapper)\(.*\*args, \*\*kwargs\)"
)
_OURS = f"{CheckError.__module__}.{CheckError.__name__}: "
_MAX_CAUSE = 400
_IDLE_SECONDS = 8.0
_STUCK = re.compile(r"^rank (\d+) was at:\n(?:.*\n)*?Current thread.*\n((?:  File .*\n?)+)", re.M)
_STUCK_FRAME = re.compile(r'File "(.+)", line \d+ in (\S+)')


class RunCrashed(CheckError):
    pass


def run(
    title: str,
    work: Callable[[], T],
    ranks: int,
    patches: Mapping[str, Any] | None,
    options: RunOptions,
) -> list[T]:
    """`patches` are `apply()`'s arguments, or `None` for an unpatched run."""

    def on_rank() -> T:
        revert()  # the caller may have applied them, as MCORE_GRADFIX=1 does
        if patches is not None:
            apply(**patches)
        return work()

    try:
        with silence(not options.verbose):
            idle = _IDLE_SECONDS if ranks > 1 else None  # one rank may be downloading
            return run_ranks(on_rank, ranks, timeout=options.timeout, idle=idle)
    except RankError as error:
        cause = _cause(str(error))
        if cause.startswith(_OURS):
            raise CheckError(cause.removeprefix(_OURS), str(error)) from None
        raise RunCrashed(f"{title} failed: {cause}", str(error)) from None


def patches_that_acted(statuses: Iterable[PatchStatus]) -> list[str]:
    acted = dict.fromkeys(each.name for each in statuses if each.changes or each.notes)
    harmless = {patch.name for patch in discover() if patch.acts_on_sound_jobs}
    return [name for name in acted if name not in harmless]


def leaving_out(patch: str, patches: Mapping[str, Any]) -> dict[str, Any]:
    """`apply()`'s arguments, with one more patch off."""
    others = dict(patches)
    for argument in NAME_LISTS:
        if (given := patches.get(argument)) is not None:
            others[argument] = set([given] if isinstance(given, str) else given) - {patch}
    return {**others, "skip": {*(others.get("skip") or ()), patch}}


def _cause(failure: str) -> str:
    headline = failure.partition("\n")[0]
    frames = list(_FRAME.finditer(failure))
    if not headline.endswith(" failed") or not frames:
        return f"{headline}{_where_stuck(failure)}"  # a rank died or hung
    cause = " ".join(failure[frames[-1].end() :].split())
    if cause.startswith(_OURS):
        return cause
    frame = [frames[0], *(each for each in frames if not _PASSES_ON.search(each[0]))][-1]
    place = "/".join(frame["file"].split(os.sep)[-3:])
    return f"{cause[:_MAX_CAUSE]} ({place}:{frame['line']})"


def _where_stuck(failure: str) -> str:
    places = []
    for rank, stack in _STUCK.findall(failure):
        calls = [call for file, call in _STUCK_FRAME.findall(stack) if not _PASSES_ON.search(file)]
        places += [f"rank {rank} in {call}" for call in calls[:1]]
    return f" ({', '.join(places)})" if places else ""
