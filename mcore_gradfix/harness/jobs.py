"""A step of a Megatron job on a layout, against the same step on one rank."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..compare.diagnosis import Judge
from ..compare.errors import CannotJudge
from ..compare.rounding import Tolerances, nudged, tolerances
from ..compare.step import Step
from . import accelerator
from .layout import Layout, places
from .runs import Patches, Run, run_patched, run_step
from .trainer import Job, Trainer
from .weights import parameters_by_global_name

TakesAStep = Callable[[Layout, Mapping[str, Tensor] | None], Step]
"""On this rank of a layout, from one rank's weights. Without any, it draws them."""


def run_on_one_rank(job: Job, patches: Patches = None) -> Step:
    return run_patched(lambda: Trainer(job, Layout(), weights=None).step(), 1, patches)[0]


unpatched_reference = functools.cache(run_on_one_rank)


def run_on_layout(
    job: Job, layout: Layout, patches: Patches = None, reference: Step | None = None, **limits: Any
) -> Run:
    """From the reference's weights. Unless it is given, that is one unpatched rank's step."""
    whole = reference or unpatched_reference(job)

    def step() -> Step:
        return Trainer(job, layout, whole.weights).step()

    return run_step(step, layout.world_size, whole, patches, **limits)


def judge_on(layout: Layout, reference: Step, allowed: Tolerances, micro_batches: int) -> Judge:
    return Judge(reference, allowed, layout.axes, places(layout), micro_batches // layout.dp)


def calibrated_judge(step: TakesAStep, layout: Layout, micro_batches: int) -> Judge:
    """On one rank: step for the reference, and again to measure what rounding can do."""
    reference = step(Layout(), None)
    if not math.isfinite(reference.loss + reference.grad_norm):
        raise CannotJudge("the loss or a gradient is not finite on one rank")
    if not any(grad.any() for grad in reference.grads.values()):
        raise CannotJudge("no parameter has a gradient on one rank")
    again = step(Layout(), nudged(reference.weights, layout.world_size // layout.pp))
    allowed = tolerances(reference, again, accelerator.tolerance(accelerator.in_use()))
    return judge_on(layout, reference, allowed, micro_batches)


def present_weights(trainer: Trainer) -> dict[str, Tensor]:
    return {n: p.detach().clone() for n, p in parameters_by_global_name(trainer.chunks).items()}
