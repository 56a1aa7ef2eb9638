"""DeepSpeed's faults, against plain autograd in one process."""

from rigs.ulysses import UlyssesJob
from rigs.ulysses_step import run

from ..measured import Measured, Patches, against


def _one_step(job: UlyssesJob, patches: Patches) -> Measured:
    found = run(job, patches)
    return against(found.expected, found.ranks)


def ulysses_zero0_scale(patches: Patches) -> Measured:
    return _one_step(UlyssesJob(sp=4), patches)


def ulysses_zero3_group(patches: Patches) -> Measured:
    job = UlyssesJob(sp=2, dp=2, zero=3, zero_config={"reduce_scatter": False})
    return _one_step(job, patches)


def ulysses_zero3_scale(patches: Patches) -> Measured:
    return _one_step(UlyssesJob(sp=4, zero=3), patches)


def sparse_predivide(patches: Patches) -> Measured:
    job = UlyssesJob(dp=2, sparse=True, config={"gradient_predivide_factor": 4.0})
    return _one_step(job, patches)
