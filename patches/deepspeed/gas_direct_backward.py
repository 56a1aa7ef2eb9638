"""Under `loss.backward()`, divide each parameter's gradient by the accumulation steps, once.

The engine never sees that loss, so it divides at each output of the model. A path through both the
loss and the logits is divided twice, and a term that passes no output not at all.
"""

from typing import Any
from weakref import WeakKeyDictionary

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import (
    BACKWARD,
    ENGINE,
    ENGINE_MODULE,
    NEWEST,
    ON_OUTPUT,
    STEPS_IN_TRIAL,
    factor_at_an_output,
    factor_on_the_loss,
)
from ._running import engine_backward, is_in_engine_backward


class _Division:
    """Its hooks stay on the parameters. They act only while armed, so that `revert()` ends them."""

    def __init__(self, engine: Any) -> None:
        self.steps: int | None = None
        for parameter in engine.module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(self._divide)

    def _divide(self, grad: Any) -> Any:
        if self.steps is None or grad is None or is_in_engine_backward():
            return grad
        return grad / self.steps

    def disarm(self) -> None:
        self.steps = None


_divisions: WeakKeyDictionary[Any, _Division] = WeakKeyDictionary()


@trial_of(ENGINE_MODULE, BACKWARD)
def _without_the_hook(backward: Any) -> Examination:
    if factor_on_the_loss(backward) == 1 / STEPS_IN_TRIAL:
        return fixed("this release scales for accumulation in engine.backward alone")
    return unknown(f"neither {BACKWARD} nor a hook that we know scales for accumulation")


@trial_of(ENGINE_MODULE, ON_OUTPUT)
def _with_the_hook(on_output: Any) -> Examination:
    factor = factor_at_an_output(on_output)
    if factor == 1:
        return fixed("this release does not divide at the model's outputs")
    if factor == 1 / STEPS_IN_TRIAL:
        return faulty("each output's gradient is divided by the accumulation steps")
    return unknown(f"{ON_OUTPUT} scales in a way that we do not know")


def _examine() -> Examination:
    return _with_the_hook() if target(ENGINE_MODULE, ON_OUTPUT) else _without_the_hook()


def _backward(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    with engine_backward():
        return wrapped(*args, **kwargs)


def _forward(_: Context, wrapped: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A weight that only the loss uses gets its gradient before any output does."""
    if engine in _divisions:
        _divisions[engine].steps = engine.gradient_accumulation_steps()
    return wrapped(engine, *args, **kwargs)


def _on_output(context: Context, wrapped: Any, engine: Any, grad: Any) -> Any:
    import torch

    steps = engine.gradient_accumulation_steps()
    if steps == 1 or engine.pipeline_parallelism or is_in_engine_backward():
        return wrapped(engine, grad)
    if torch._C._are_functorch_transforms_active():  # no gradient reaches a parameter
        return wrapped(engine, grad)
    if engine not in _divisions:
        _divisions[engine] = _Division(engine)
        what = "scaled for accumulation under loss.backward(), instead of each output"
        context.changed_in(engine, what, engine.module.parameters())
    _divisions[engine].steps = steps
    torch.autograd.Variable._execution_engine.queue_callback(_divisions[engine].disarm)
    return grad


PATCH = Patch(
    name="gas_direct_backward",
    fault="Under loss.backward(), gradients are divided by the accumulation steps twice, or never",
    trigger="Accumulation with loss.backward() in place of engine.backward(loss), and a model that "
    "returns its loss and logits, or a loss term that does not come from the engine's output",
    symptom=Symptom(("factor", "direction"), needs=("accumulating",)),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.18.3", NEWEST),
    examine=_examine,
    hooks=(
        Hook(ENGINE_MODULE, BACKWARD, _backward),
        Hook(ENGINE_MODULE, f"{ENGINE}.forward", _forward),
        Hook(ENGINE_MODULE, ON_OUTPUT, _on_output, takes=("grad",)),
    ),
)
