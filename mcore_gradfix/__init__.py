"""Fixes for silent gradient faults in pinned releases of distributed-training frameworks.

import mcore_gradfix
mcore_gradfix.apply()
"""

from collections.abc import Iterable

from .patches import discover as _discover
from .patching import GradfixError, PatchStatus, State
from .patching.engine import Engine as _Engine
from .patching.options import parse_options as _parse_options

__version__ = "0.1.0"
__all__ = ["GradfixError", "PatchStatus", "State", "apply", "revert", "status"]

_engine = _Engine(_discover)


def apply(
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    enable: str | Iterable[str] | None = None,
    strict: bool = False,
    average_in_collective: bool | None = None,
) -> dict[str, PatchStatus]:
    """Turn the patches on in this process. Every rank must make the same call.

    It imports no framework: a patch takes hold when its target is imported, or at once if it
    already was. Calling it again is safe, and the latest call's arguments hold.

    Args:
        only: Names of the patches to turn on, instead of the default set.
        skip: Names of patches to leave off.
        enable: Names of opt-in patches to turn on as well.
        strict: Raise `GradfixError` where the default logs a warning.
        average_in_collective: Overrides the flag in Megatron's data-parallel config. With `None`
            a value given in that config holds, and otherwise the patch chooses.

    Returns:
        What `status()` returns.

    Raises:
        ValueError: A patch name is unknown, or the arguments contradict each other.
    """
    _engine.apply(
        _parse_options(_engine.patches, only, skip, enable, strict, average_in_collective)
    )
    return status()


def status() -> dict[str, PatchStatus]:
    """Where each patch stands on this rank, by name, read from the live objects."""
    return _engine.status()


def revert() -> None:
    """Remove our wrappers, and nobody else's. A model that was already fixed stays fixed."""
    _engine.revert()
