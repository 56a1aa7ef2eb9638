"""One model under the guard: which steps are checked, and how the ranks reach one verdict.

Every branch here depends only on what all ranks share: the options, the config, the step and the
findings. That is what keeps their collectives in line.
"""

from typing import Any, Protocol

import torch

from ..patching import Context, agreement
from ..patching.context import logger
from ..patching.exchange import union
from .diagnoses import Diagnosis, Observation
from .findings import FIRST_STEPS, FindingLog
from .history import History
from .process_groups import ProcessGroups, why_unsupported
from .report import GuardError
from .step_check import StepCheck

_INCOMPLETE = "shows no fault so far, but not all of it could be judged"
_LAST_RETRY = 128
_MOST_MISSED = 2  # roll calls in a row. Each holds the job up
_ABOUT_MISSING_PARAMETERS = (Diagnosis.OTHER_PARAMETERS.name, Diagnosis.NOT_ON_ALL_RANKS.name)


class Ranks(Protocol):
    """Those of one model. `ProcessGroups` explains the fields."""

    @property
    def axes(self) -> tuple[Any, ...]: ...
    @property
    def is_first(self) -> bool: ...
    @property
    def spans_the_job(self) -> bool: ...


class ModelMonitor:
    def __init__(self, context: Context, findings: FindingLog) -> None:
        self._context = context
        self._findings = findings
        self._history = History()
        self._groups: Ranks | None = None
        self._missed = 0
        self._step = 0
        self._disabled = False
        self._outcomes_said: set[str] = set()
        self._summarised_steps = 0
        self._summary: list[str] = []

    def begin_step(self, model: list[Any], config: Any, tp_group: Any = None) -> StepCheck | None:
        if not self._count_step():
            return None
        if torch.cuda.is_current_stream_capturing():
            self._disable("its step is captured in a CUDA graph")
        elif reason := why_unsupported(model, config):
            self._disable(reason)
        else:
            if not isinstance(self._groups, ProcessGroups):
                self._groups = ProcessGroups.of(model, config, tp_group)
            if self._are_all_here(self._groups):
                return StepCheck(model, config, self._groups, self._history, self._step)
        return None

    def _count_step(self) -> bool:
        """Whether the new step is to be checked."""
        self._step += 1
        if self._disabled:
            return False
        if self._step > FIRST_STEPS:
            self._summarise()
        return self._is_due()

    def judge_gradients(self, check: StepCheck) -> None:
        self._findings.steps.append(self._step)
        if len(self._findings.steps) == 1:
            self._findings.record("norm", [Observation(Diagnosis.NO_OPTIMIZER.name)], self._step)
        self._share("gradients", check.judge_gradients(), check.groups)

    def judge_norm(self, check: StepCheck, optimizer: Any) -> None:
        if self._findings.is_undecided("norm") or self._is_periodic():
            self._share("norm", check.judge_norm(optimizer), check.groups)

    def _are_all_here(self, groups: Ranks) -> bool:
        refusal = agreement.roll_call(agreement.ranks_on(groups.axes), f"guard, step {self._step}")
        if refusal is None:
            self._missed = 0
            self._findings.record("setup", [], self._step)
        elif refusal.ranks_differ:
            self._disable_for(refusal.why, groups)
        else:
            self._missed += 1
            gives_up = refusal.store_failed or self._missed == _MOST_MISSED
            what = "this model" if gives_up else f"step {self._step}"
            self._not_judging(refusal.why, what, may_raise=False)
            self._disabled = gives_up
        return refusal is None

    def _is_periodic(self) -> bool:
        every = self._context.options.guard_every
        return every is not None and self._step % every == 0

    def _is_due(self) -> bool:
        is_retry = self._step <= _LAST_RETRY and self._step.bit_count() == 1
        return (
            self._step <= FIRST_STEPS
            or self._is_periodic()
            or (is_retry and self._findings.may_learn_more)
        )

    def _share(self, phase: str, observed: list[Observation], groups: ProcessGroups) -> None:
        shared = [Observation(*each) for each in union(groups.axes, observed)]
        if any(each.diagnosis == Diagnosis.FAILED.name for each in shared):
            # A rank that failed has sent no parameters, which says nothing about the job.
            shared = [each for each in shared if each.diagnosis not in _ABOUT_MISSING_PARAMETERS]
        self._conclude(phase, shared, groups.is_first)

    def _conclude(self, phase: str, observed: list[Observation], announce: bool) -> None:
        findings = self._findings.record(phase, observed, self._step)
        if findings and self._context.options.guard == "raise":
            raise GuardError(findings)
        for finding in findings if announce else ():
            logger.warning("WARNING: guard: %s", finding)
        if phase == "norm" and announce and not self._findings.reported:
            outcome = "passed" if self._is_all_judged() else _INCOMPLETE
            if outcome not in self._outcomes_said:
                self._outcomes_said.add(outcome)
                logger.info("guard: step %d %s", self._step, outcome)

    def _is_all_judged(self) -> bool:
        return all(each.is_idle for each in self._findings.unjudged())

    def _disable(self, reason: str) -> None:
        self._disabled = True
        self._not_judging(reason, "this model", may_raise=True)

    def _not_judging(self, reason: str, what: str, may_raise: bool) -> None:
        whole_model = Observation(Diagnosis.WHOLE_MODEL.name, detail=reason)
        self._findings.record("setup", [whole_model], self._step)
        is_first = self._groups.is_first if self._groups else torch.distributed.get_rank() == 0
        self._context.warn(f"not judging {what}, since {reason}", log=is_first, may_raise=may_raise)

    def _disable_for(self, difference: str, groups: Ranks) -> None:
        if not groups.spans_the_job:  # a rank that was asked may rightly run something else
            self._disable(f"it spans a part of the job, and {difference}")
            return
        self._disabled = True
        observed = [
            Observation(Diagnosis.OTHER_SETUP.name, detail=difference),
            Observation(Diagnosis.WHOLE_MODEL.name, detail="the ranks are set up differently"),
        ]
        # On every rank, since the first may be the one without a guard.
        self._conclude("setup", observed, announce=True)

    def _summarise(self) -> None:
        """After the first steps, and after a later check only if it has changed something."""
        steps = len(self._findings.steps)
        if self._summarised_steps == steps or not (self._groups and self._groups.is_first):
            return
        self._summarised_steps = steps
        summary = [f"findings: {len(self._findings.reported)}"]
        summary += (f"not judged: {each}" for each in self._findings.unjudged())
        if not self._is_all_judged():
            summary.append("to judge that, compare this job with one rank: mcore-gradfix record")
        if summary != self._summary:
            self._summary = summary
            logger.info("guard: looked at %d steps; %s", steps, "\n  ".join(summary))
