"""Keep accelerate from dividing a loss by the accumulation steps, which `Trainer` has seen to."""

import functools
from typing import Any

from mcore_gradfix.frameworks.transformers.trainer import MODULE, dividing_by
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    unknown,
)

from ._trials import STEP, counted_ones, methods, weights_of_losses


@functools.cache
def _examined(*_: Any) -> Examination:
    if (weights := weights_of_losses(counted_ones, (1, 3))) == [0.25, 0.75]:
        return faulty("Trainer scales the loss for the whole step, so accelerate must not")
    return unknown(f"Trainer weights a quarter and three quarters of a step by {weights}")


def _on_step(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    accelerator = trainer.accelerator
    steps = accelerator.gradient_accumulation_steps
    if steps == 1 or trainer.is_deepspeed_enabled:  # there accelerate does not divide
        return wrapped(trainer, *args, **kwargs)
    what = f"divided by the accumulation steps once, not twice (removed /{steps})"
    context.changed_in(trainer, what, trainer.model.parameters())
    with dividing_by(accelerator, 1):  # not for good: a subclass's own step may rely on it
        return wrapped(trainer, *args, **kwargs)


PATCH = Patch(
    name="trainer_divides_twice",
    fault="Every gradient is divided by the accumulation steps a second time",
    trigger="Trainer with gradient accumulation, and without DeepSpeed",
    symptom=Symptom(("factor",)),
    harm=Harm.FACTOR_ON_ALL,
    upstream=("https://github.com/huggingface/transformers/issues/40052",),
    package="transformers",
    affected=Releases("5.2.0", "5.5.3"),
    examine=lambda: _examined(*methods()),
    hooks=(Hook(MODULE, STEP, _on_step, takes=("inputs",)),),
)
