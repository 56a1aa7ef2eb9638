"""Tell the recorder before and after each update, of a framework's optimizer or a plain one."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..frameworks import pytorch
from ..patching import Context, Hook
from ..patching.declaration import service
from ..patching.framework import Framework, Lifecycle, Outcome, Updates
from ..patching.installation import Installation
from .clipping import Clipping
from .forward import ForwardPasses
from .header import JobShape, place_in_the_job
from .recorder import Reading, Recorder


def follow_the_job(recorder: Recorder) -> None:
    recorder.forward = ForwardPasses(recorder.guarded, recorder.request.disturbs)
    recorder.on_stop(recorder.forward.close)
    recorder.on_stop(TorchOptimizers(recorder).close)
    for framework in recorder.frameworks:
        if framework.updates:
            recorder.on_stop(FrameworkOptimizers(recorder, framework, framework.updates).close)


class FrameworkOptimizers:
    def __init__(self, recorder: Recorder, framework: Framework, updates: Updates) -> None:
        self._recorder, self._framework, self._updates = recorder, framework, updates
        # Those of the last step, or else all that were built, such as by a job with no reduction.
        self._built = [weakref.ref(model) for model in framework.existing_models()]
        self._stepped: list[weakref.ref[Any]] = []
        stages = Lifecycle(lambda: None, self._on_ready, self._on_step, lambda *_: None)
        hooks = tuple(Hook(*method, self._on_update) for method in updates.methods)
        self._installations = [
            Installation(framework.lifecycle(stages)),
            Installation(service("record", hooks=hooks)),
        ]
        for each in self._installations:
            each.turn_on()

    def close(self) -> None:
        for each in self._installations:
            each.turn_off()

    def _on_ready(self, model: Any) -> None:
        self._built.append(weakref.ref(model))

    def _on_step(self, models: list[Any]) -> None:
        self._stepped = [*map(weakref.ref, models)]

    def _on_update(self, _: Context, wrapped: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.updates_under_way:
            return wrapped(owner, *args, **kwargs)
        models = [model for each in self._stepped or self._built if (model := each()) is not None]
        update = recorder.guarded(self._read)(owner, models)
        recorder.updates_under_way += 1
        try:
            result = wrapped(owner, *args, **kwargs)
        finally:
            recorder.updates_under_way -= 1
        if update:
            recorder.guarded(self._write)(owner, models, update, result)
        return result

    def _read(self, owner: Any, models: list[Any]) -> Reading | None:
        self._framework.synchronize()  # offloading may still be copying gradients to the host
        parameters = self._updates.parameters(owner, models)
        return self._recorder.read(owner, parameters, self._updates.steps_taken(owner))

    def _write(self, owner: Any, models: list[Any], update: Reading, result: Any) -> None:
        self._framework.synchronize()
        updates = self._updates
        job = JobShape(self._framework.name, updates.axes(owner), updates.modes(owner, models))
        self._recorder.write(owner, update, updates.outcome(owner, result), job, ends_step=True)


class TorchOptimizers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._clipping = Clipping(recorder.guarded, lambda: recorder.forward.count)
        self._update: Reading | None = None
        self._last_hook: Any = None
        self._steps_begun = 0
        self._trained: set[int] = set()
        # These stay: the recording ends inside one, while torch is iterating over them.
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)
        hook = Hook("torch.amp.grad_scaler", "GradScaler._maybe_opt_step", self._on_scaled_step)
        self._scaling = Installation(service("record", hooks=(hook,)))
        self._scaling.turn_on()

    def close(self) -> None:
        self._scaling.turn_off()
        self._clipping.close()

    @property
    def _is_idle(self) -> bool:
        return torch.compiler.is_compiling() or not self._recorder.is_on

    def _on_scaled_step(
        self, _: Context, wrapped: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        begun = self._steps_begun
        result = wrapped(scaler, optimizer, *args, **kwargs)
        if begun == self._steps_begun and not self._recorder.updates_under_way:
            self._recorder.guarded(self._recorder.skip)(optimizer)
        return result

    def _before(self, optimizer: Any, *_: Any) -> None:
        if self._is_idle:
            return
        self._steps_begun += 1
        self._recorder.updates_under_way += 1
        if self._recorder.updates_under_way == 1:
            # The script's own hooks come after this one, and may reduce or clip the gradients.
            self._last_hook = optimizer.register_step_pre_hook(self._after_all_hooks)

    def _after_all_hooks(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_idle or self._recorder.updates_under_way > 1:
            return None
        self._update = None
        read = functools.partial(self._recorder.guarded(self._read), optimizer)
        if len(args) > 1 and callable(args[1]):
            return (args[0], _then_once(args[1], read), *args[2:]), kwargs
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": _then_once(closure, read)}
        return read()

    def _read(self, optimizer: Any) -> None:
        models = self._recorder.forward.models
        parameters = [*pytorch.local_parameters(optimizer, models, self._clipping.factors)]
        # DeepSpeed and checkpoint loaders step on zeros, before any pass, to allocate the state.
        if models or any(each.gradient is not None and each.gradient.any() for each in parameters):
            self._update = self._recorder.read(optimizer, parameters)

    def _after(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._last_hook:
            self._last_hook.remove()
            self._last_hook = None
        if self._is_idle:
            return
        self._recorder.updates_under_way -= 1
        if self._update and not self._recorder.updates_under_way:
            self._recorder.guarded(self._write)(optimizer, self._update)

    def _write(self, optimizer: Any, update: Reading) -> None:
        self._update = None
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        outcome = Outcome(not getattr(optimizer, "found_inf", False), self._clipping.take_norm(own))
        self._trained |= own
        models = self._recorder.forward.models
        trained = {id(p) for model in models for p in model.parameters() if p.requires_grad}
        if ends_step := bool(models) and trained <= self._trained:
            self._trained.clear()
        job = JobShape("torch", {"ranks": place_in_the_job()})
        self._recorder.write(optimizer, update, outcome, job, ends_step)


def _then_once(closure: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    """Lightning computes the gradients inside the step. L-BFGS does so several times."""
    pending = [then]

    def call(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if pending:
            pending.pop()()
        return loss

    return call
