"""Divide a micro-batch of online DPO, Nash-MD or XPO by the accumulation steps.

Their `training_step` leaves that to accelerate, which `Trainer` tells of no accumulation. The loss
that they log is divided, so it looks right.
"""

from typing import Any

from mcore_gradfix.frameworks.transformers.trainer import MODULE, dividing_by, micro_batches
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    require_as_measured,
)

from ._moved import hooks_on, module_of

_STEPS = {
    ("online_dpo", "OnlineDPOTrainer.training_step"): (
        "35ab16cf9f-4783e5 b54056cc71-4783e5 fe23a99d23-4783e5 f3794ab295-4783e5 3676c1368a-4783e5 "
        "274e9d3733-4783e5 3dd8332f3d-4783e5 a2b5e9c760-4783e5 1072ffe401-4783e5"
    ),
    ("nash_md", "NashMDTrainer.training_step"): "f8ec01f282 6f4c23e2af 0f47fe78c8 d9c7d5526e",
    ("xpo", "XPOTrainer.training_step"): "0dae2a8b0d 7ed78017b9 4e86978fb5 5f36215161",
}


def _examine() -> Examination:
    imported = {key: module for key in _STEPS if (module := module_of(*key))}
    for (folder, method), module in imported.items():
        require_as_measured(module, {method: _STEPS[folder, method]})
    if imported:
        return faulty("the loss goes to the backward pass undivided")
    return fixed("none of those trainers is imported")


def _on_step(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    steps = micro_batches(trainer)
    # DeepSpeed divides by itself.
    if trainer.is_deepspeed_enabled or trainer.accelerator.gradient_accumulation_steps == steps:
        return wrapped(trainer, *args, **kwargs)
    context.changed_in(trainer, "divided by the accumulation steps", trainer.model.parameters())
    with dividing_by(trainer.accelerator, steps):
        return wrapped(trainer, *args, **kwargs)


PATCH = Patch(
    name="online_dpo_accumulation",
    fault="Every gradient is multiplied by the accumulation steps",
    trigger="TRL's OnlineDPOTrainer, NashMDTrainer or XPOTrainer with gradient accumulation, and "
    "without DeepSpeed",
    symptom=Symptom(("factor",)),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="trl",
    affected=Releases("0.20.0", "1.20.0"),
    modules=("trl", MODULE),
    examine=_examine,
    hooks=tuple(hook for key in _STEPS for hook in hooks_on(*key, _on_step, "inputs")),
)
