"""Follow a job's optimizers for some steps, and then take every hook off again.

Nothing here may raise into a user's job, or wait for another rank.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..patching import Context
from ..patching.framework import Framework, LocalParameter, Outcome
from . import file
from .header import JobShape, Survey, header_of, versions_in_use
from .numbering import steps_taken

if TYPE_CHECKING:
    from .fingerprint import Addressed, WeightsBefore
    from .forward import ForwardPasses

_Key = tuple[int, str, int]
"""An optimizer's id, a parameter's name, and which of those with that name it is."""


class Request(NamedTuple):
    folder: Path
    steps: int = 1
    first: int = 1
    """By the trainer's own count."""
    disturbs: bool = False
    """For the noise floor. Such a run is ours, so it ends with its recording."""


@dataclasses.dataclass
class Reading:
    """What was read before an update."""

    update: file.Update
    parts: dict[_Key, file.Part] = dataclasses.field(default_factory=dict)
    weights: dict[_Key, WeightsBefore] = dataclasses.field(default_factory=dict)


class Recorder:
    """A step is one update by each of the job's optimizers."""

    forward: ForwardPasses

    def __init__(self, request: Request, frameworks: Sequence[Framework], survey: Survey) -> None:
        self.request, self.frameworks, self._survey = request, frameworks, survey
        self.context = Context("record")
        self.is_on = True
        self.updates_under_way = 0
        """One optimizer's step may call another's."""
        # Asked now, before any rank of this job can have taken a step.
        self._is_taken = os.path.isdir(request.folder) and bool(file.rank_files(request.folder))
        self._path: Path | None = None
        self._number: int | None = None
        """Of the present step, by the trainer's count, which has the skipped ones too."""
        self._earlier = self._recorded = self._passes_at_the_last_skip = 0
        self._stepped: set[int] = set()
        self._addressed: dict[_Key, Addressed] = {}
        self._frozen: dict[_Key, file.Part] = {}
        self._with_a_gradient: set[_Key] = set()
        self._has_moved = False
        self._hooks = contextlib.ExitStack()
        self.at_exit = functools.partial(self.guarded(self._at_exit), os.getpid())
        atexit.register(self.at_exit)

    def guarded(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """On any error the recording stops short of its last line, and the job goes on."""

        def call(*args: Any) -> Any:
            try:
                return work(*args) if self.is_on else None
            except Exception as error:
                self._stop()
                if self.request.disturbs:
                    raise SystemExit(
                        f"[mcore_gradfix] no noise floor: {_describe(error)}"
                    ) from None
                self.context.warn(f"the job goes on unrecorded: {_describe(error)}")
                return None

        return call

    def on_stop(self, close: Callable[[], None]) -> None:
        self._hooks.callback(close)

    @property
    def _is_early(self) -> bool:
        return not self._path and (self._number or 1) < self.request.first

    @property
    def _is_extra(self) -> bool:
        return self._recorded >= self.request.steps

    def read(
        self, optimizer: Any, parameters: Iterable[LocalParameter], own_count: int | None = None
    ) -> Reading | None:
        """Before the update. `None` if all the steps have been recorded."""
        if id(optimizer) in self._stepped:
            self._end_step()
            if not self.is_on:
                return None
        if self._is_taken:
            raise FileExistsError(f"{self.request.folder} already holds a recording")
        self._number = self._number or steps_taken(optimizer, self.frameworks, own_count) + 1
        unreadable: dict[str, str] = {}
        samples, passes = self.forward.take_samples()
        step, number = self._recorded + 1, self._number
        reading = Reading(file.Update(step, None, "", samples, [], unreadable, number, passes))
        occurrences: Counter[str] = Counter()
        for held in filter(_is_comparable, parameters):
            occurrences[held.name] += 1
            try:
                self._read(held, (id(optimizer), held.name, occurrences[held.name]), reading)
            except Exception as error:
                unreadable[held.name] = held.why_unreadable or _describe(error)
        return reading

    def _read(self, held: LocalParameter, key: _Key, reading: Reading) -> None:
        from .fingerprint import WeightsBefore, addressed, fingerprint

        if held.why_unreadable:
            raise ValueError(held.why_unreadable)
        if not held.is_trained:
            if not self._path and key not in self._frozen:
                self._frozen[key] = fingerprint(held, addressed(held))
            return
        if self._is_extra and key not in self._addressed:
            return
        self.forward.note_dtype(held.weights)
        self.forward.note_dtype(held.gradient)
        if key not in self._addressed:
            self._addressed[key] = addressed(held)
        if self._is_early:
            return
        part = reading.parts[key] = fingerprint(held, self._addressed[key])
        if not held.is_updated_later:
            reading.weights[key] = WeightsBefore(held, part, self._addressed[key])

    def skip(self, optimizer: Any) -> None:
        """The job leaves an update out, as after an overflow in fp16."""
        if self._passes_at_the_last_skip != self.forward.count:  # not once for each optimizer
            self._passes_at_the_last_skip = self.forward.count
            self._number = (self._number or steps_taken(optimizer, self.frameworks, None) + 1) + 1
            self.forward.take_samples()

    def write(
        self, optimizer: Any, reading: Reading, outcome: Outcome, job: JobShape, ends_step: bool
    ) -> None:
        """After the update."""
        if not outcome.is_applied:
            self.skip(optimizer)
            return
        if not self._is_early:
            self._append(reading, outcome, job)
        self._stepped.add(id(optimizer))
        if ends_step:
            self._end_step()

    def _append(self, reading: Reading, outcome: Outcome, job: JobShape) -> None:
        norm = None if outcome.grad_norm is None else float(outcome.grad_norm)
        parts = [*self._frozen.values()]
        self._frozen.clear()
        for key, part in reading.parts.items():
            if before := reading.weights.pop(key, None):
                part = before.with_the_change()
            self._has_moved |= any(part.change)
            if any(part.values):
                self._with_a_gradient.add(key)
            if outcome.threshold is not None:
                part = part._replace(clipped_by=_clipping_factor(norm, outcome.threshold))
            parts.append(part)
        self._path = self._path or file.create(self.request.folder, self._header(job))
        update = dataclasses.replace(reading.update, grad_norm=norm, dtype=self.forward.dtype)
        file.append(self._path, dataclasses.replace(update, parts=parts))

    def _header(self, job: JobShape) -> file.Header:
        forward = self.forward
        return header_of(
            job,
            self._survey,
            self.context.warnings,
            versions=versions_in_use(self.frameworks),
            steps=self.request.steps,
            earlier_steps=self._earlier,
            randomness=[*forward.randomness],
            balancing=[*forward.balancing],
            disturbed_in=forward.disturbance and forward.disturbance.dtype,
        )

    def _end_step(self) -> None:
        self._stepped.clear()
        self._number = (self._number or 1) + 1
        if self._path is None:
            self._earlier += 1
            return
        self._recorded += 1
        if not self._is_extra:
            return
        file.finish(self._path)
        for key in self._with_a_gradient if self._has_moved else ():
            self._addressed.pop(key, None)
        # A disturbed run's ranks must all end in the same step, whatever each is waiting for.
        is_waiting = self._addressed or self.request.disturbs
        if not is_waiting or self._earlier + self._recorded >= file.WAKING_STEPS:
            self._finish()
            if self.request.disturbs:
                raise SystemExit(0)

    def forgo_extra_steps(self) -> None:
        if self._is_extra:
            self._finish()

    def _at_exit(self, process: int) -> None:
        if self._path and os.getpid() == process:
            if self._stepped or not self._is_extra:
                file.finish(self._path)
            self._recorded += bool(self._stepped)
            self._finish()

    def _finish(self) -> None:
        self._stop()
        steps = f"{self._recorded} step{'s' * (self._recorded > 1)}"
        self.context.note(f"{steps} written to {self.request.folder}", log=True)

    def _stop(self) -> None:
        self.is_on = False
        self._addressed.clear()
        with contextlib.suppress(Exception):
            self._hooks.close()


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def _is_comparable(held: LocalParameter) -> bool:
    """How frozen weights are quantised differs by layout."""
    if not held.is_trained and not held.weights.is_floating_point():
        return False
    return all(each is None or each.numel() for each in (held.weights, held.gradient))


def _clipping_factor(norm: float | None, threshold: float) -> float | None:
    if threshold <= 0:
        return 1.0
    return None if norm is None else min(1.0, threshold / (norm + 1e-6))
