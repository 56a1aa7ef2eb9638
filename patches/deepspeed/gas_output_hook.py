"""Divide the loss by the accumulation steps, instead of the gradient of each output of the model.

With a hook on each output, a path through both the loss and the logits is divided twice, each
earlier pipeline stage once more, and a term that passes no output not at all. 0.18.3 also divides
when `scale_wrt_gas=False` says not to.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    defined,
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import (
    BACKWARD,
    ENGINE_MODULE,
    ON_OUTPUT,
    STEPS_IN_TRIAL,
    UPSTREAM,
    factor_at_an_output,
    factor_on_the_loss,
)
from ._running import engine_backward, is_in_engine_backward


@trial_of(ENGINE_MODULE, BACKWARD)
def _examine(backward: Any) -> Examination:
    factor = factor_on_the_loss(backward)
    if factor == 1 / STEPS_IN_TRIAL:
        return fixed("this release divides the loss itself")
    if (factor, factor_at_an_output(defined(ENGINE_MODULE, ON_OUTPUT))) == (1, 1 / STEPS_IN_TRIAL):
        return faulty("each output's gradient is divided, and the loss is not")
    return unknown(f"{BACKWARD} scales the loss in a way that we do not know")


def _backward(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    steps, given = engine.gradient_accumulation_steps(), arguments(wrapped, engine, *args, **kwargs)
    if steps > 1:
        what = "scaled for accumulation at the loss, not at each output"
        context.changed_in(engine, what, engine.module.parameters())
    with engine_backward():
        if steps == 1 or not given.get("scale_wrt_gas", True):
            return wrapped(engine, *args, **kwargs)
        share = given["loss"] / steps
        call_with(wrapped, {"loss": share}, engine, *args, **kwargs)
    return share


def _on_output(context: Context, wrapped: Any, engine: Any, grad: Any) -> Any:
    if engine.pipeline_parallelism and engine.gradient_accumulation_steps() > 1:
        what = "scaled for accumulation on the last pipeline stage alone"
        context.changed_in(engine, what, engine.module.parameters())
        return grad
    return grad if grad is None or is_in_engine_backward() else wrapped(engine, grad)


PATCH = Patch(
    name="gas_output_hook",
    fault="Gradients are divided by the accumulation steps twice, or not at all",
    trigger="Accumulation with a model that returns its loss and logits, the pipeline engine, or "
    "a loss term that does not come from the engine's output. On 0.18.3, any Trainer",
    symptom=Symptom(("factor", "direction"), needs=("accumulating",)),
    harm={Harm.FACTOR_ON_ALL: "", Harm.FACTOR_ON_SOME: ""},
    upstream=(f"{UPSTREAM}/issues/8245", f"{UPSTREAM}/pull/7724", f"{UPSTREAM}/issues/8152"),
    package="deepspeed",
    affected=Releases("0.18.3", "0.19.5"),
    examine=_examine,
    hooks=(
        Hook(ENGINE_MODULE, BACKWARD, _backward, takes=("loss", "scale_wrt_gas")),
        Hook(ENGINE_MODULE, ON_OUTPUT, _on_output, takes=("grad",)),
    ),
)
