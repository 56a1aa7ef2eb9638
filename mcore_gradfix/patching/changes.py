"""`apply()` and `revert()` in a running job, where one rank must not change its patches alone.

Patches add collectives, and move parameters between a framework's. A rank that gained or lost one
by itself would hang its peers. So once a model spans several ranks, a change waits for them all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import agreement
from .context import Context
from .declaration import Hook, service
from .framework import Framework
from .installation import Installation
from .options import ApplyOptions


class Changes:
    """Options of `None` stand for `revert()`."""

    def __init__(
        self,
        frameworks: Sequence[Framework],
        choices: Callable[[ApplyOptions | None], list[str]],
        adopt: Callable[[ApplyOptions | None], None],
    ) -> None:
        self._frameworks, self._choices, self._adopt = frameworks, choices, adopt
        self._put_off: tuple[ApplyOptions | None, Callable[[], bool]] | None = None
        hooks = (
            Hook(*each.end_of_step, self._at_end_of_step, optional=True) for each in frameworks
        )
        self._second_tries = [Installation(service("all patches", hooks=(h,))) for h in hooks]

    def request(self, present: ApplyOptions | None, wanted: ApplyOptions | None) -> None:
        self._forget()
        all_ask = self._question(self._choices(present), self._choices(wanted))
        if all_ask is None or all_ask():
            self._adopt(wanted)
            return
        self._put_off = wanted, all_ask
        for each in self._second_tries:
            each.turn_on()
        self._warn(
            f"{_call(wanted)} is put off to the end of the next step, since other ranks of the "
            "model have not called it"
        )

    def _question(self, present: list[str], wanted: list[str]) -> Callable[[], bool] | None:
        """`None` if the change is nobody else's business."""
        if _joint(present, has_tp=True) == _joint(wanted, has_tp=True):
            return None
        grids = [f.groups(model) for f in self._frameworks for model in f.existing_models()]
        spans = (agreement.ranks_on(grid.values()) for grid in grids)
        ranks: Sequence[int] = max(spans, key=len, default=())
        has_tp = any("tp" in g and (g["tp"] is None or g["tp"].size() > 1) for g in grids)
        if len(ranks) < 2 or _joint(present, has_tp) == (joint := _joint(wanted, has_tp)):
            return None
        return functools.partial(
            agreement.all_ask_for, ranks, joint, lambda theirs: _joint(theirs, has_tp) == joint
        )

    def _at_end_of_step(self, _: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        """A rank that was only slow has called it by now, and all are at the same point."""
        result = wrapped(*args, **kwargs)
        if put_off := self._put_off:
            self._forget()
            wanted, all_ask = put_off
            if all_ask():
                self._adopt(wanted)
            else:
                self._warn(
                    f"{_call(wanted)} was dropped, since ranks with different patches train "
                    "wrongly or hang; call it on every rank at the same step"
                )
        return result

    def _forget(self) -> None:
        self._put_off = None
        for each in self._second_tries:
            each.turn_off()

    def _warn(self, message: str) -> None:
        Context("all patches").warn(message)  # a new one, so that a repeat is logged too


def _call(wanted: ApplyOptions | None) -> str:
    return "revert()" if wanted is None else "apply()"


def _joint(choices: list[str], has_tp: bool) -> list[str]:
    """The patches, and the rules of `sync`. The guard holds a roll call of its own."""
    return [
        each for each in choices if each.isidentifier() or (has_tp and each.startswith("sync["))
    ]
