"""Fixes for silent gradient faults in pinned releases of distributed-training frameworks.

import mcore_gradfix
mcore_gradfix.apply()
"""

import os
from collections.abc import Iterable, Mapping

from .frameworks import discover as _discover_frameworks
from .frameworks.megatron.overrides import Overrides as _Overrides
from .guard import Finding, GuardError, GuardReport, Unjudged, Verdict
from .guard import Guard as _Guard
from .patches import discover as _discover
from .patching import GradfixError, PatchStatus, State
from .patching.context import Context as _Context
from .patching.context import own_rank as _own_rank
from .patching.engine import Engine as _Engine
from .patching.options import parse_options as _parse_options
from .patching.variables import RECORDING as _RECORDING
from .patching.variables import with_variables as _with_variables
from .record.session import Session as _Session

__version__ = "0.2.0"
__all__ = [
    "Finding",
    "GradfixError",
    "GuardError",
    "GuardReport",
    "PatchStatus",
    "State",
    "Unjudged",
    "Verdict",
    "apply",
    "guard_report",
    "revert",
    "status",
]

_frameworks = _discover_frameworks()
_guard, _sync = _Guard(_frameworks), _Overrides()
_services = _sync.patch, *_guard.services
_engine = _Engine(_discover, _frameworks, _services, _sync.release, __version__)
_recording = _Session(_engine)
_told = _Context("variables")


def apply(
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    enable: str | Iterable[str] | None = None,
    strict: bool | None = None,
    average_in_collective: bool | None = None,
    guard: str | None = None,
    sync: Mapping[str, str] | None = None,
    guard_every: int | None = None,
    record: str | os.PathLike[str] | None = None,
    record_steps: int | None = None,
    record_from: int | None = None,
    record_noise: bool | None = None,
) -> dict[str, PatchStatus]:
    """Turn the patches on in this process. Every rank must make the same call.

    It imports no framework: a patch takes hold when its target is imported, or at once if it
    already was. Calling it again is safe, and replaces the earlier call. An argument that is `None`
    comes from its variable, such as `MCORE_GRADFIX_SKIP`.

    Args:
        only: Names of the patches to turn on, instead of the default set.
        skip: Names of patches to leave off.
        enable: Names of opt-in patches to turn on as well.
        strict: Raise `GradfixError` where the default logs a warning.
        average_in_collective: Overrides the flag in Megatron's data-parallel config. With `None`
            a value given in that config holds, and otherwise the patch chooses.
        guard: "warn" or "raise", to check how a Megatron, DeepSpeed or Trainer job syncs its
            gradients on its first steps, or "off". `guard_report()` has the result.
        sync: Patterns of parameter names, each with "sum", "average" or "none": how to reduce
            them over TP, whatever the model or a patch says. The last match holds.
        guard_every: Have the guard look at every Nth step too.
        record: A folder to write fingerprints of the gradients to, for `mcore-gradfix diff`. Once
            started, a recording runs to its end, whatever later calls say.
        record_steps: How many steps to record. The default is one.
        record_from: The first step to record, by the trainer's own count.
        record_noise: Make this the disturbed run that gives `record`'s folder its noise floor. The
            process exits once it is recorded.

    Returns:
        What `status()` returns.

    Raises:
        ValueError: A patch name is unknown, or the arguments contradict each other.
    """
    given, notices = _with_variables(locals())
    recording = {name: given.pop(name) for name in _RECORDING if name in given}
    options = _parse_options(_engine.patches, **given)
    _recording.start(**recording)
    for notice in notices:
        _told.warn(notice, log=_own_rank() == 0, may_raise=False)
    _engine.apply(options)
    return status()


def status() -> dict[str, PatchStatus]:
    """Where each patch stands on this rank, by name, read from the live objects."""
    return _engine.status()


def guard_report() -> GuardReport:
    """What the guard has found and what it could not judge. It communicates with no rank."""
    return _guard.report()


def revert() -> None:
    """Remove our wrappers, and nobody else's. A model that was already fixed stays fixed."""
    _engine.revert()
