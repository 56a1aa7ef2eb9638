"""A step of a whole Megatron model on a layout, against the same step on one rank."""

import functools

import mcore_gradfix
from mcore_gradfix.check.layout import Layout
from mcore_gradfix.check.step import Job, Step
from rigs.compare import run_on_layout, run_on_one_rank

from .measured import Measured, Patches

_one_rank = functools.cache(run_on_one_rank)


def on_layout(
    job: Job, layout: Layout, patches: Patches, reference: Step | None = None
) -> Measured:
    """Unless it is given, the reference runs without any patch."""
    found = run_on_layout(
        job, layout, reference or _one_rank(job), first=lambda: mcore_gradfix.apply(**patches)
    )
    return Measured(found.grads, found.grad_norm, found.loss)
