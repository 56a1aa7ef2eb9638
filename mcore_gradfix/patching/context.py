"""What a running patch is given: the user's options, and the means to tell the user."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from .options import Options


class GradfixError(RuntimeError):
    """Raised under `strict=True` where the default logs a warning."""


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up each time, since launchers replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"[mcore_gradfix] {self.format(record)}\n")
        except Exception:
            self.handleError(record)


logger = logging.getLogger("mcore_gradfix")
if not logger.handlers:
    # Not left to the root logger: launchers turn its handlers down to errors only.
    logger.addHandler(_ToStderr())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class Context:
    def __init__(self, name: str) -> None:
        self.name = name
        self.options = Options(off={})
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.unsupported: str | None = None
        """Why a part of this job is beyond the patch, although it is in place."""
        self._changed: Counter[str] = Counter()
        self._unannounced: Counter[str] = Counter()
        self._recorded: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()

    @property
    def is_on(self) -> bool:
        return self.name not in self.options.off

    @property
    def changes(self) -> list[str]:
        return _describe(self._changed)

    def changed(self, what: str, parameters: int) -> None:
        """Record a change. `what` completes "N parameters ..."; equal ones are added up."""
        if parameters:
            self._changed[what] += parameters
            if _rank() == 0:
                self._unannounced[what] += parameters

    def changed_in(self, owner: object, what: str, parameters: Iterable[Any]) -> None:
        """For a hook that runs at every step: count the trained `parameters` the first time."""
        recorded = self._recorded.setdefault(owner, set())
        if what not in recorded:
            recorded.add(what)
            self.changed(what, sum(parameter.requires_grad for parameter in parameters))

    def announce(self) -> None:
        """Log one line for all the changes since the last one."""
        if self._unannounced:
            logger.info("%s: %s", self.name, "; ".join(_describe(self._unannounced)))
            self._unannounced.clear()

    def note(self, message: str, *, log: bool = False) -> None:
        """Explain, in `status()`, something that leaves the gradients right."""
        if message not in self.notes:
            self.notes.append(message)
            if log and _rank() == 0:
                logger.info("%s: %s", self.name, message)

    def give_up(self, why: str) -> None:
        """The job has run into code that the patch does not know. Its state says so from now on."""
        self.unsupported = why
        self.warn(why)

    def warn(self, message: str, *, log: bool = True, may_raise: bool = True) -> None:
        """Log on any rank, since the trouble may be on one pipeline stage only.

        Ranks that know a peer to be giving the same warning pass `log=False`. Trouble with our
        own bookkeeping passes `may_raise=False`: it must not end a job, even a strict one.
        """
        is_new = message not in self.warnings
        if is_new:
            self.warnings.append(message)
        if self.options.strict and may_raise:
            raise GradfixError(f"{self.name}: {message}")
        if is_new and log:
            logger.warning("WARNING on rank %d: %s: %s", _rank(), self.name, message)


def _describe(changes: Counter[str]) -> list[str]:
    return [f"{n} parameter{'' if n == 1 else 's'} {what}" for what, n in changes.items()]


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
