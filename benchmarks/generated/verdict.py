"""What must hold of every generated job. It imports no framework."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mcore_gradfix import GradfixError, GuardReport
from mcore_gradfix.cpu import RankError
from mcore_gradfix.harness.runs import Patches

STEPS = 3
IDLE_SECONDS = 8
HOLDS = {
    "matches": "Matches one rank",
    "stops": "Stops with the cause",
    "cannot run": "Does not finish without the patches either",
}
FAILS = {
    "wrong": "Differs from one rank",
    "harmed": "Finishes only without the patches",
    "stopped though sound": "Stops, though it is right unpatched",
    "blamed": "Is right, and the guard blames it",
}


@dataclass(frozen=True)
class Finished:
    off: dict[str, float]
    """The relative errors that are past the tolerance, by step and name."""
    report: GuardReport | None = None
    """The guard's, unless the job has no gradients for it to judge."""


class CannotRun(Exception):
    pass


class Job(Protocol):
    def run(self, patches: Patches) -> Finished:
        """All its steps, on real ranks, against one rank. Raises `RankError` or `CannotRun`."""


class Verdict(NamedTuple):
    kind: str
    """A key of `HOLDS` or of `FAILS`."""
    why: str = ""


def verdict_of(job: Job, **options: object) -> Verdict:
    """`options` go to `apply()`. The guard has a run of its own, since its collectives could hold
    ranks together that would otherwise part."""
    kind, why = "matches", ""
    for guard in ({}, {"guard": "warn", "guard_every": 1}):
        found = _attempt(job, {**options, **guard})
        if isinstance(found, CannotRun):
            kind, why = "cannot run", str(found)
        elif isinstance(found, RankError):
            is_stop = isinstance(found.exception, GradfixError)
            kind, why = "stops" if is_stop else "cannot run", str(found.raised or found.summary)
        elif found.off:
            name = max(found.off, key=found.off.__getitem__)
            kind, why = "wrong", f"{len(found.off)} are off, {name} by {found.off[name]:.2g}"
        elif found.report is None:
            break
        elif found.report.findings:
            kind, why = "blamed", str(found.report.findings[0])
        if kind != "matches":
            break
    if kind not in ("stops", "cannot run"):
        return Verdict(kind, why)
    plain = _attempt(job, None)
    if isinstance(plain, Finished) and kind == "cannot run":
        return Verdict("harmed", why)
    if isinstance(plain, Finished) and not plain.off:
        return Verdict("stopped though sound", why)
    return Verdict(kind, why)


def _attempt(job: Job, patches: Patches) -> Finished | RankError | CannotRun:
    try:
        return job.run(patches)
    except (RankError, CannotRun) as error:
        return error
