"""A judge whose tolerances are measured on one rank. It imports no training framework."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..compare.diagnosis import Judge
from ..compare.errors import CannotJudge
from ..compare.rounding import Tolerances, nudged, tolerances
from ..compare.step import Step
from . import accelerator
from .layout import Layout, places

TakesAStep = Callable[[Layout, Mapping[str, Tensor] | None], Step]
"""On this rank of a layout, from one rank's weights. Without any, it draws them."""


def judge_on(layout: Layout, reference: Step, allowed: Tolerances, micro_batches: int) -> Judge:
    return Judge(reference, allowed, layout.axes, places(layout), micro_batches // layout.dp)


def judge_from(
    reference: Step,
    after_nudge: Step,
    layout: Layout,
    micro_batches: int,
    dtype: torch.dtype | None = None,
) -> Judge:
    """`dtype` is that of the arithmetic, if it is not the weights'."""
    if not math.isfinite(reference.loss + reference.grad_norm):
        raise CannotJudge("the loss or a gradient is not finite on one rank")
    if not any(grad.any() for grad in reference.grads.values()):
        raise CannotJudge("no parameter has a gradient on one rank")
    allowed = tolerances(reference, after_nudge, accelerator.tolerance(accelerator.in_use()), dtype)
    return judge_on(layout, reference, allowed, micro_batches)


def calibrated_judge(step: TakesAStep, layout: Layout, micro_batches: int) -> Judge:
    """On one rank: step for the reference, and again to measure what rounding can do."""
    reference = step(Layout(), None)
    again = step(Layout(), nudged(reference.weights, layout.world_size // layout.pp))
    return judge_from(reference, again, layout, micro_batches)
