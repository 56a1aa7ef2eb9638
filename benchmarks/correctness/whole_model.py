"""A step of a whole Megatron model on a layout, against the same step on one rank."""

import mcore_gradfix
from mcore_gradfix.compare.step import Step
from mcore_gradfix.harness.jobs import run_on_layout
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job

from .measured import Measured, Patches


def on_layout(
    job: Job, layout: Layout, patches: Patches, reference: Step | None = None
) -> Measured:
    """Unless it is given, the reference runs without any patch."""
    found = run_on_layout(
        job, layout, lambda: mcore_gradfix.apply(**patches), reference, idle=3
    ).comparison
    return Measured(found.grads, found.grad_norm, found.loss)
