"""Follow a job's optimizers for some steps, and then take every hook off again.

Nothing here may raise into the job, or wait for another rank.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..patching import Context
from ..patching.framework import Framework, LocalParameter, Outcome
from . import file
from .header import Job, Survey, header_of

if TYPE_CHECKING:
    from .fingerprint import Addressed
    from .forward import ForwardPasses


class Recorder:
    """A step is one update by each of the job's optimizers."""

    forward: ForwardPasses

    def __init__(
        self, folder: Path, steps: int, frameworks: Sequence[Framework], survey: Survey
    ) -> None:
        from wrapt import register_post_import_hook  # not importable yet from a `.pth` file

        self.folder, self.steps, self._survey = folder, steps, survey
        self.context = Context("record")
        self.is_on = True
        self.updates_under_way = 0
        """One optimizer's step may call another's."""
        # Asked now, before any rank of this job can have taken a step.
        self._is_taken = os.path.isdir(folder) and bool(file.rank_files(folder))
        self._path: Path | None = None
        self._step = 1
        self._stepped: set[int] = set()
        self._addressed: dict[tuple[int, str, int], Addressed] = {}
        self._hooks = contextlib.ExitStack()
        register_post_import_hook(self.guarded(lambda _: self._follow(frameworks)), "torch")
        atexit.register(self.guarded(self._at_exit), os.getpid())

    def guarded(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """On any error the recording stops short of its last line, and the job goes on."""

        def call(*args: Any) -> Any:
            try:
                return work(*args) if self.is_on else None
            except Exception as error:
                self._stop()
                self.context.warn(f"the job goes on unrecorded: {_describe(error)}")
                return None

        return call

    def _follow(self, frameworks: Sequence[Framework]) -> None:
        from .forward import ForwardPasses
        from .optimizers import FrameworkOptimizers, TorchOptimizers

        self.forward = ForwardPasses(self.guarded)
        self._hooks.callback(self.forward.close)
        self._hooks.callback(TorchOptimizers(self).close)
        for framework in frameworks:
            if framework.updates:
                self._hooks.callback(FrameworkOptimizers(self, framework, framework.updates).close)

    def read(self, optimizer: Any, parameters: Iterable[LocalParameter]) -> file.Update | None:
        """Before the update. `None` if all the steps have been recorded."""
        if id(optimizer) in self._stepped:
            self._end_step()
            if not self.is_on:
                return None
        if self._is_taken:
            raise FileExistsError(f"{self.folder} already holds a recording")
        parts, unreadable = [], {}
        occurrences: Counter[str] = Counter()
        for held in filter(self._is_wanted, parameters):
            occurrences[held.name] += 1
            try:
                parts.append(self._part(held, (id(optimizer), held.name, occurrences[held.name])))
            except Exception as error:
                unreadable[held.name] = _describe(error)
        dtype = max(self.forward.dtypes, key=file.DTYPES.index, default=file.DTYPES[0])
        return file.Update(self._step, None, dtype, self.forward.take_samples(), parts, unreadable)

    def _is_wanted(self, held: LocalParameter) -> bool:
        """Frozen weights are read once, unless they are quantised, which differs by layout."""
        if not held.is_trained and (self._path or not held.weights.is_floating_point()):
            return False
        return all(each is None or each.numel() for each in (held.weights, held.gradient))

    def _part(self, held: LocalParameter, key: tuple[int, str, int]) -> file.Part:
        from .fingerprint import fingerprint

        self.forward.note_dtype(held.weights)
        self.forward.note_dtype(held.gradient)
        keep = held.is_trained and self._step < self.steps
        part, addressed = fingerprint(held, self._addressed.get(key), keep)
        if keep:
            self._addressed[key] = addressed
        return part

    def write(
        self, optimizer: Any, update: file.Update, outcome: Outcome, job: Job, ends_step: bool
    ) -> None:
        """After the update."""
        if not outcome.is_applied:
            return
        if self._path is None:
            header = header_of(job, self.steps, self._survey, self.context.warnings)
            self._path = file.create(self.folder, header)
        norm = None if outcome.grad_norm is None else float(outcome.grad_norm)
        file.append(self._path, dataclasses.replace(update, grad_norm=norm))
        self._stepped.add(id(optimizer))
        if ends_step:
            self._end_step()

    def _end_step(self) -> None:
        self._stepped.clear()
        self._step += 1
        if self._step > self.steps:
            self._finish()

    def _at_exit(self, process: int) -> None:
        if self._path and os.getpid() == process:
            self._step += bool(self._stepped)
            self._finish()

    def _finish(self) -> None:
        assert self._path is not None
        file.finish(self._path)
        self._stop()
        steps = self._step - 1
        self.context.note(f"{steps} step{'s' * (steps > 1)} written to {self.folder}", log=True)

    def _stop(self) -> None:
        self.is_on = False
        self._addressed.clear()
        with contextlib.suppress(Exception):
            self._hooks.close()


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]
