"""Under `loss.backward()`, divide each parameter's gradient by the accumulation steps, once.

The engine never sees that loss, so it divides at each output of the model. A path through both the
loss and the logits is divided twice, and a term that passes no output not at all.
"""

from typing import Any
from weakref import WeakKeyDictionary

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    target,
)
from mcore_gradfix.patching.trial import Trial, trial_of

from ._engine import (
    BACKWARD,
    ENGINE,
    ENGINE_MODULE,
    NEWEST,
    ON_OUTPUT,
    STEPS_IN_TRIAL,
    engine_in,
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
def _divides_only_the_loss(backward: Any) -> str:
    if factor_on_the_loss(backward) != 1 / STEPS_IN_TRIAL:
        raise Unsupported(f"neither {BACKWARD} nor a hook that we know scales for accumulation")
    return "this release scales for accumulation in engine.backward alone"


@trial_of(ENGINE_MODULE, ON_OUTPUT)
def _leaves_outputs_alone(on_output: Any) -> str | None:
    with Trial(ON_OUTPUT) as trial:
        factor = trial.copy(on_output)(engine_in(trial, _scale_wrt_gas=True), 1.0)
    if factor not in (1, 1 / STEPS_IN_TRIAL):
        raise Unsupported(f"{ON_OUTPUT} scales in a way that we do not know")
    return "this release does not divide at the model's outputs" if factor == 1 else None


def _not_needed() -> str | None:
    has_hook = target(ENGINE_MODULE, ON_OUTPUT) is not None
    return _leaves_outputs_alone() if has_hook else _divides_only_the_loss()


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
    not_needed=_not_needed,
    hooks=(
        Hook(ENGINE_MODULE, BACKWARD, _backward),
        Hook(ENGINE_MODULE, f"{ENGINE}.forward", _forward),
        Hook(ENGINE_MODULE, ON_OUTPUT, _on_output, takes=("grad",)),
    ),
)
