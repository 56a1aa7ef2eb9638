"""One data-parallel engine under the guard. It spans the job, so its ranks are the world's."""

from typing import Any

import torch
import torch.distributed as dist

from ..patching import Context
from ..patching.framework import Framework
from .diagnoses import Diagnosis, Observation
from .engine_check import EngineCheck
from .findings import FindingLog
from .micro_batches import MicroBatches
from .model_monitor import ModelMonitor


class _World:
    spans_the_job = True

    def __init__(self) -> None:
        self.axes, self.is_first = (dist.group.WORLD,), dist.get_rank() == 0


class EngineMonitor(ModelMonitor):
    def __init__(self, context: Context, framework: Framework) -> None:
        assert framework.data_parallel is not None
        self._reader, self._gradients = framework.data_parallel, framework.gradients
        self.findings = FindingLog(self._reader.remedy)
        super().__init__(context, self.findings)
        self._groups = self._world = _World()
        self._micro_batches: MicroBatches | None = None
        self._check: EngineCheck | None = None
        self._is_updating = False
        self._foreign: set[str] = set()
        self._is_watched: bool | None = None
        """Whether the coming step is to be checked. `None` until that is decided."""

    def expect_a_step(self) -> None:
        """No gradient has been computed for it yet."""
        self._is_watched = self._count_step()

    def on_micro_batch(self, engine: Any) -> None:
        """Before a forward or backward pass. Ours are then the last hooks on the parameters."""
        reader = self._reader
        if self._micro_batches:
            self._micro_batches.begin_next()
        elif self._is_watched and torch.is_grad_enabled() and not reader.why_unreadable(engine):
            sizes = {each: reader.size(each) for each in reader.trained(engine).values()}
            self._micro_batches = MicroBatches(sizes, reader.device(engine))

    def stop(self) -> None:
        if self._micro_batches:
            self._micro_batches.stop()
        if self._check:
            self._check.close()
            self._check = None

    def before_update(self, engine: Any) -> None:
        self.stop()
        self._is_updating = True
        micro_batches, self._micro_batches = self._micro_batches, None
        is_watched = self._count_step() if self._is_watched is None else self._is_watched
        self._is_watched = None
        if not is_watched:
            return
        if reason := self._reader.why_unreadable(engine):
            self._disable(reason)
            return
        if not self._are_all_here(self._world):
            return
        check = EngineCheck(engine, self._reader, self._gradients, micro_batches, self._foreign)
        self._findings.steps.append(self._step)
        self._check = check
        self._share_with_all("gradients", check.judge_gradients(len(self._findings.steps) == 1))

    def after_update(self) -> None:
        """A trainer may come here without an update, as at the end of an epoch."""
        if not self._is_updating:
            return
        check, self._is_updating = self._check, False
        self.stop()
        if check:
            self._share_with_all("norm", check.judge_norm())
        self.expect_a_step()

    def _share_with_all(self, phase: str, observed: list[Observation]) -> None:
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, observed)
        # A measured detail differs from step to step, and the finding is still the same one.
        known = {
            (f.verdict, name) for f in self._findings.reported for name in f.parameters or [""]
        }
        shared = {
            (each.diagnosis, each.name, each.stage): each
            for theirs in reversed(gathered)
            for each in theirs
            if (each.message.verdict, each.name) not in known
        }
        if any(each.diagnosis == Diagnosis.FAILED.name for each in shared.values()):
            shared.pop((Diagnosis.NOT_FINITE.name, "", None), None)
        self._conclude(phase, [*shared.values()], self._world.is_first)
