"""What a trainer has to provide, before any framework is imported."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import cpu
from .errors import CheckError
from .options import BaseOptions, Option


@dataclass(frozen=True)
class Order:
    """A check whose input has been accepted."""

    planner: str
    """A module, whose `plan(*arguments, options, folder, progress)` is a context with a `Plan`."""
    arguments: tuple[Any, ...]
    options: BaseOptions
    stack: Sequence[str]
    """The modules to import once, before the planner and before the ranks are forked."""
    preload: Callable[..., None] = cpu.preload
    """Imports them on a machine without a device."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those that the command sets."""
    at_import: Mapping[str, str] = field(default_factory=dict)
    """Those of them that the stack reads as it is imported."""
    path: Sequence[str] = ()
    """Folders ahead of `sys.path`, which may hold a checkout of the stack."""
    directory: str | None = None
    """Where the command runs, if a shell script has gone elsewhere."""


@dataclass(frozen=True)
class TrainerSpec:
    title: str
    usage: Sequence[str]
    """Each way to ask for it, as it follows `mcore-gradfix check`."""
    flags: Sequence[Option]
    """Trainers may share a flag. MODEL and those of `BaseOptions` are there for all."""
    read: Callable[[Sequence[str] | None, Mapping[str, Any]], Order | None]
    """Gets the command, if there is one, and our flags. `None` passes them to the next trainer."""


def refuse_others(given: Iterable[str], taken: Iterable[Option], why: str, *more: str) -> None:
    if others := sorted({*given} - {"patches", *more, *(each.name for each in taken)}):
        flag = "MODEL" if others[0] == "model" else f"--{others[0].replace('_', '-')}"
        raise CheckError(f"{flag} {why}")
