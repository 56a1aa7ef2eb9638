"""A step of a Megatron job on a layout, against the same step on one rank."""

import functools
from typing import Any

from torch import Tensor

from ..compare.step import Step
from .layout import Layout
from .runs import Patches, Run, run_patched, run_step
from .trainer import Job, Trainer
from .weights import parameters_by_global_name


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


def present_weights(trainer: Trainer) -> dict[str, Tensor]:
    return {n: p.detach().clone() for n, p in parameters_by_global_name(trainer.chunks).items()}
