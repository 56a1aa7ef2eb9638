"""The three moments of a step at which the guard looks, and the models that it watches."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from ..frameworks.megatron.models import (
    AFTER_REDUCTIONS,
    REDUCTION,
    REDUCTION_MODULE,
    are_whole_chunks,
    service,
)
from ..patching import Context, Hook
from .ledger import Ledger
from .report import GuardReport

if TYPE_CHECKING:
    from .look import Look
    from .watch import Watch

_OPTIMIZER_MODULE = "megatron.core.optimizer.optimizer"
_OPTIMIZERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")


class Guard:
    def __init__(self) -> None:
        self._options: object = None
        self._watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()
        self._ledgers: list[Ledger] = []
        self._awaiting_reductions: tuple[Watch, Look] | None = None
        self._awaiting_optimizer: tuple[Watch, Look] | None = None
        self.patch = service(
            "guard",
            catch_up=self._start_anew,
            hooks=(
                Hook(REDUCTION_MODULE, REDUCTION, self._on_tp_reduction),
                Hook(REDUCTION_MODULE, AFTER_REDUCTIONS, self._after_reductions),
                *(
                    Hook(_OPTIMIZER_MODULE, f"{name}.prepare_grads", self._on_step, optional=True)
                    for name in _OPTIMIZERS
                ),
            ),
        )

    def report(self) -> GuardReport:
        return GuardReport(
            steps=tuple(sorted({step for ledger in self._ledgers for step in ledger.steps})),
            findings=tuple(each for ledger in self._ledgers for each in ledger.findings),
            unjudged=tuple(each for ledger in self._ledgers for each in ledger.unjudged()),
        )

    def _on_tp_reduction(
        self, context: Context, wrapped: Any, model: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if are_whole_chunks(model):
            self._awaiting_reductions = self._awaiting_optimizer = None
            watch = self._watch_of(context, model)
            if look := watch.begin_step(model, *args, **kwargs):
                self._awaiting_reductions = watch, look
        return wrapped(model, *args, **kwargs)

    def _start_anew(self, context: Context) -> None:
        self._options, self._ledgers = context.options, []
        self._watches.clear()
        self._awaiting_reductions = self._awaiting_optimizer = None

    def _watch_of(self, context: Context, model: list[Any]) -> Watch:
        if self._options != context.options:  # what was found may no longer hold
            self._start_anew(context)
        if model[0] not in self._watches:
            from .watch import Watch

            self._ledgers.append(Ledger())
            self._watches[model[0]] = Watch(context, self._ledgers[-1])
        return self._watches[model[0]]

    def _after_reductions(self, _: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        awaiting, self._awaiting_reductions = self._awaiting_reductions, None
        if awaiting:
            self._awaiting_optimizer = watch, look = awaiting
            watch.judge_gradients(look)
        return result

    def _on_step(self, _: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # Taken first, so that a chain's members, which come through here too, find nothing.
        awaiting, self._awaiting_optimizer = self._awaiting_optimizer, None
        result = wrapped(optimizer, *args, **kwargs)
        if awaiting:
            watch, look = awaiting
            watch.judge_norm(look, optimizer)
        return result
