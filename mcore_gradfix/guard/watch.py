"""One model under the guard: which steps are looked at, and how the ranks reach one verdict.

Every branch here depends only on what all ranks share: the options, the config, the step and the
ledger. That is what keeps their collectives in line.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..patching import Context, agreement
from ..patching.context import logger
from ..patching.exchange import union
from .causes import Cause, Note
from .grid import Grid, why_unsupported
from .ledger import Ledger
from .look import Look
from .memory import Memory
from .report import GuardError

_FIRST_STEPS = 3  # warm-up may start at a rate of zero, so `lora_A` has a gradient on the third
_LAST_RETRY = 128
_MOST_MISSED = 2  # roll calls in a row. Each holds the job up
_ABOUT_MISSING_PARAMETERS = (Cause.OTHER_PARAMETERS.name, Cause.NOT_ON_ALL_RANKS.name)


class Watch:
    def __init__(self, context: Context, ledger: Ledger) -> None:
        self._context = context
        self._ledger = ledger
        self._memory = Memory()
        self._grid: Grid | None = None
        self._missed = 0
        self._step = 0
        self._stood_down = False
        self._summarised_steps = 0
        self._summary: list[str] = []

    def begin_step(self, model: list[Any], config: Any, tp_group: Any = None) -> Look | None:
        self._step += 1
        if self._stood_down:
            return None
        if self._step > _FIRST_STEPS:
            self._summarise()
        if not self._is_due():
            return None
        if torch.cuda.is_current_stream_capturing():
            self._stand_down("its step is captured in a CUDA graph")
        elif reason := why_unsupported(model, config):
            self._stand_down(reason)
        else:
            self._grid = self._grid or Grid.of(model, config, tp_group)
            if self._are_all_here(self._grid):
                return Look(model, config, self._grid, self._memory, self._step)
        return None

    def judge_gradients(self, look: Look) -> None:
        self._ledger.steps.append(self._step)
        if len(self._ledger.steps) == 1:
            self._ledger.record("norm", [Note(Cause.NO_OPTIMIZER.name)], self._step)
        self._share("gradients", look.judge_gradients(), look.grid)

    def judge_norm(self, look: Look, optimizer: Any) -> None:
        if self._ledger.is_open("norm") or self._is_periodic():
            self._share("norm", look.judge_norm(optimizer), look.grid)

    def _are_all_here(self, grid: Grid) -> bool:
        refusal = agreement.roll_call(agreement.ranks_on(grid.axes), f"guard, step {self._step}")
        if refusal is None:
            self._missed = 0
            self._ledger.record("setup", [], self._step)
        elif refusal.ranks_differ:
            self._stand_down_for(refusal.why, grid)
        else:
            self._missed += 1
            gives_up = refusal.store_failed or self._missed == _MOST_MISSED
            self._not_judging(
                refusal.why, "this model" if gives_up else f"step {self._step}", may_raise=False
            )
            self._stood_down = gives_up
        return refusal is None

    def _is_periodic(self) -> bool:
        every = self._context.options.guard_every
        return every is not None and self._step % every == 0

    def _is_due(self) -> bool:
        is_retry = self._step <= _LAST_RETRY and self._step.bit_count() == 1
        return (
            self._step <= _FIRST_STEPS
            or self._is_periodic()
            or (is_retry and self._ledger.may_learn_more)
        )

    def _share(self, phase: str, notes: Iterable[Note], grid: Grid) -> None:
        shared = [Note(*each) for each in union(grid.axes, notes)]
        if any(note.cause == Cause.FAILED.name for note in shared):
            # A rank that failed has sent no parameters, which says nothing about the job.
            shared = [note for note in shared if note.cause not in _ABOUT_MISSING_PARAMETERS]
        self._conclude(phase, shared, grid.is_first)

    def _conclude(self, phase: str, notes: Iterable[Note], log: bool) -> None:
        findings = self._ledger.record(phase, notes, self._step)
        if findings and self._context.options.guard == "raise":
            raise GuardError(findings)
        for finding in findings if log else ():
            logger.warning("WARNING: guard: %s", finding)

    def _stand_down(self, reason: str) -> None:
        self._stood_down = True
        self._not_judging(reason, "this model", may_raise=True)

    def _not_judging(self, reason: str, what: str, may_raise: bool) -> None:
        self._ledger.record("setup", [Note(Cause.WHOLE_MODEL.name, detail=reason)], self._step)
        is_first = self._grid.is_first if self._grid else torch.distributed.get_rank() == 0
        self._context.warn(f"not judging {what}, since {reason}", log=is_first, may_raise=may_raise)

    def _stand_down_for(self, difference: str, grid: Grid) -> None:
        if not grid.spans_the_job:  # a rank that was asked may rightly run something else
            self._stand_down(f"it spans a part of the job, and {difference}")
            return
        self._stood_down = True
        notes = [
            Note(Cause.OTHER_SETUP.name, detail=difference),
            Note(Cause.WHOLE_MODEL.name, detail="the ranks are set up differently"),
        ]
        self._conclude("setup", notes, log=True)  # the first rank may be the one without a guard

    def _summarise(self) -> None:
        """After the first steps, and after a later look only if it has changed something."""
        ledger = self._ledger
        if self._summarised_steps == len(ledger.steps) or not (self._grid and self._grid.is_first):
            return
        self._summarised_steps = len(ledger.steps)
        summary = [f"findings: {len(ledger.findings)}"]
        summary += (f"not judged: {each}" for each in ledger.unjudged())
        if summary != self._summary:
            self._summary = summary
            logger.info("guard: looked at %d steps; %s", len(ledger.steps), "\n  ".join(summary))
