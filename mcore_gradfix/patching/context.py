"""What a running patch is given: the user's options, and the means to tell the user."""

import functools
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from .options import ApplyOptions


class GradfixError(RuntimeError):
    """The job is known to be wrong. Under `strict=True`, also that it may be."""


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


stops: dict[str, str] = {}
"""By patch, why this job must not make its next update. `gate` raises them."""


def _refuse_the_update(*_: Any) -> None:
    if stops:
        raise GradfixError("\n".join(stops.values()))


@functools.cache
def _guard_every_optimizer() -> None:
    """For a job that trains outside the frameworks that we know."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_refuse_the_update)


class Context:
    def __init__(self, name: str) -> None:
        self.name = name
        self.options = ApplyOptions(off={})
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
            if own_rank() == 0:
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
            if log and own_rank() == 0:
                logger.info("%s: %s", self.name, message)

    def stop(self, why: str, at_once: bool = False) -> None:
        """The job is known to be wrong, and the patch cannot mend it. `why` names a remedy too.

        This returns: the ranks raise together, before the update. So it serves trouble that only
        one pipeline stage sees, and it does not end a job that only infers or exports.
        `at_once` is for what the ranks have found together, just before an update.
        """
        self.unsupported = why
        if is_new := why not in self.warnings:
            self.warnings.append(why)
        message = (
            f"{self.name}: {why}. To train with the fault, use apply(skip={self.name!r}) "
            f"or MCORE_GRADFIX_SKIP={self.name}"
        )
        if self.options.strict or at_once:
            raise GradfixError(message)
        stops.setdefault(self.name, message)
        if is_new:
            logger.error("ERROR on rank %d: this job must not train: %s", own_rank(), message)
            if "torch" in sys.modules:
                _guard_every_optimizer()

    def too_late(self, what: str, before: str) -> None:
        self.stop(f"apply() came too late: {what}. Call it before {before}")

    def give_up(self, why: str) -> None:
        """The patch does not know this code, so the job may be right or wrong."""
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
            logger.warning("WARNING on rank %d: %s: %s", own_rank(), self.name, message)


def _describe(changes: Counter[str]) -> list[str]:
    return [f"{n} parameter{'' if n == 1 else 's'} {what}" for what, n in changes.items()]


def own_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
