"""The moments of a step at which the guard runs, and a monitor for each model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..frameworks.megatron.models import (
    AFTER_REDUCTIONS,
    REDUCTION,
    REDUCTION_MODULE,
    are_whole_chunks,
    service,
)
from ..frameworks.megatron.optimizers import OPTIMIZER_MODULE, OPTIMIZERS
from ..patching import Context, Hook, Patch, declaration
from ..patching.framework import DataParallel, Framework
from .report import GuardReport

if TYPE_CHECKING:
    from .engine_monitor import EngineMonitor
    from .findings import FindingLog
    from .model_monitor import ModelMonitor
    from .step_check import StepCheck


class Guard:
    """Megatron has checks of its own. Any other framework's model is called an engine here."""

    def __init__(self, frameworks: Iterable[Framework]) -> None:
        self._options: object = None
        self._monitors: weakref.WeakKeyDictionary[Any, ModelMonitor] = weakref.WeakKeyDictionary()
        self._engines: weakref.WeakKeyDictionary[Any, EngineMonitor] = weakref.WeakKeyDictionary()
        self._finding_logs: list[FindingLog] = []
        self._awaiting_reductions: tuple[ModelMonitor, StepCheck] | None = None
        self._awaiting_optimizer: tuple[ModelMonitor, StepCheck] | None = None
        on_megatron = service(
            "guard",
            catch_up=self._start_anew,
            hooks=(
                Hook(REDUCTION_MODULE, REDUCTION, self._on_tp_reduction),
                Hook(REDUCTION_MODULE, AFTER_REDUCTIONS, self._after_reductions),
                *(
                    Hook(OPTIMIZER_MODULE, f"{name}.prepare_grads", self._on_step, optional=True)
                    for name in OPTIMIZERS
                ),
            ),
        )
        self.services = [
            on_megatron,
            *(self._service(each, each.data_parallel) for each in frameworks if each.data_parallel),
        ]

    def _service(self, framework: Framework, step: DataParallel) -> Patch:
        module, cls = framework.model
        hooks = (
            Hook(module, f"{cls}.__init__", functools.partial(self._on_new_engine, framework)),
            *(Hook(*method, self._on_micro_batch) for method in step.passes),
            Hook(*step.update, functools.partial(self._on_update, framework)),
            *(Hook(*method, self._after_update) for method in [step.after_update] if method),
        )
        package = next(iter(framework.packages), "")
        return declaration.service(
            "guard", package, framework=framework.name, hooks=hooks, catch_up=self._start_anew
        )

    def report(self) -> GuardReport:
        return GuardReport(
            steps=tuple(sorted({step for log in self._finding_logs for step in log.steps})),
            findings=tuple(each for log in self._finding_logs for each in log.reported),
            unjudged=tuple(each for log in self._finding_logs for each in log.unjudged()),
        )

    def _on_tp_reduction(
        self, context: Context, wrapped: Any, model: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if are_whole_chunks(model):
            self._awaiting_reductions = self._awaiting_optimizer = None
            monitor = self._monitor_of(context, model)
            if check := monitor.begin_step(model, *args, **kwargs):
                self._awaiting_reductions = monitor, check
        return wrapped(model, *args, **kwargs)

    def _start_anew(self, context: Context) -> None:
        self._options, self._finding_logs = context.options, []
        self._monitors.clear()
        while self._engines:
            self._engines.popitem()[1].stop()
        self._awaiting_reductions = self._awaiting_optimizer = None

    def _monitor_of(self, context: Context, model: list[Any]) -> ModelMonitor:
        if self._options != context.options:  # what was found may no longer hold
            self._start_anew(context)
        if model[0] not in self._monitors:
            from .findings import FindingLog
            from .model_monitor import ModelMonitor

            self._finding_logs.append(FindingLog())
            self._monitors[model[0]] = ModelMonitor(context, self._finding_logs[-1])
        return self._monitors[model[0]]

    def _after_reductions(self, _: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        awaiting, self._awaiting_reductions = self._awaiting_reductions, None
        if awaiting:
            self._awaiting_optimizer = monitor, check = awaiting
            monitor.judge_gradients(check)
        return result

    def _on_step(self, _: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # Taken first, so that a chain's members, which come through here too, find nothing.
        awaiting, self._awaiting_optimizer = self._awaiting_optimizer, None
        result = wrapped(optimizer, *args, **kwargs)
        if awaiting:
            monitor, check = awaiting
            monitor.judge_norm(check, optimizer)
        return result

    def _monitor_of_engine(
        self, framework: Framework, context: Context, engine: Any
    ) -> EngineMonitor:
        if self._options != context.options:
            self._start_anew(context)
        if engine not in self._engines:
            from .engine_monitor import EngineMonitor

            self._engines[engine] = EngineMonitor(context, framework)
            self._finding_logs.append(self._engines[engine].findings)
        return self._engines[engine]

    def _on_new_engine(
        self,
        framework: Framework,
        context: Context,
        wrapped: Any,
        engine: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        wrapped(engine, *args, **kwargs)
        if framework.data_parallel and framework.data_parallel.is_guarded(engine):
            self._monitor_of_engine(framework, context, engine).expect_a_step()

    def _on_micro_batch(
        self, _: Context, wrapped: Any, engine: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if monitor := self._engines.get(engine):
            monitor.on_micro_batch(engine)
        return wrapped(engine, *args, **kwargs)

    def _on_update(
        self,
        framework: Framework,
        context: Context,
        wrapped: Any,
        engine: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        step = framework.data_parallel
        if step is None or not step.is_guarded(engine):
            return wrapped(engine, *args, **kwargs)
        monitor = self._monitor_of_engine(framework, context, engine)
        monitor.before_update(engine)
        result = wrapped(engine, *args, **kwargs)
        if step.after_update is None:
            monitor.after_update()
        return result

    def _after_update(
        self, _: Context, wrapped: Any, engine: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = wrapped(engine, *args, **kwargs)
        if monitor := self._engines.get(engine):
            monitor.after_update()
        return result
