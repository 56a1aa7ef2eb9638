"""Three updates of DeepSpeed's Muon or AdamW against plain torch.

A job has the words of `accumulation`, and these: "muon", "clips", "single" for no accumulation,
"all_reduce" for no reduce-scatter, "groups" for two of Adam's, and "resumes" for a last step from a
checkpoint. In place of gradients, a run has each step's change of the weights.
"""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from .. import status
from ..compare.step import Step
from ..harness.deepspeed.job import EngineJob
from ..harness.deepspeed.reference import by_step
from ..harness.deepspeed.updates import Course, Rule, in_plain_torch, on_this_rank
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched
from ..patching.context import GradfixError, stops
from . import accumulation
from .runner import new_folder

_OWN_WORDS = {"muon", "clips", "single", "all_reduce", "groups", "resumes"}


def job_of(words: str) -> tuple[EngineJob, Rule]:
    given = words.split()
    job = accumulation.job_of(" ".join(word for word in given if word not in _OWN_WORDS))
    is_refused = job.stage == 3 and "muon" in given
    zero = {**job.config["zero_optimization"]}
    zero["reduce_scatter"] = not ("all_reduce" in given or is_refused)
    job = dataclasses.replace(
        job,
        config={**job.config, "zero_optimization": zero},
        clips="clips" in given,
        micro_batches=1 if "single" in given else 4,
    )
    # With so large an epsilon, Adam shows a factor on its gradient.
    return job, Rule("muon" in given, 0.75, (0.5, 0.75), 0.25, 0.125, has_groups="groups" in given)


def _step(words: str, folder: Path) -> Step:
    whole, resumed = on_this_rank(*job_of(words), folder if "resumes" in words else None)
    if isinstance(resumed, str):
        raise RuntimeError(resumed)
    course = Course([*whole.weights[:-1], (resumed or whole).weights[-1]])
    return Step(dist.get_rank(), 0.0, 1.0, by_step(course.changes))


@functools.cache
def _reference(words: str) -> Step:
    (changes,) = run_patched(lambda: in_plain_torch(*job_of(words)).changes, 1, None)
    return Step(0, 0.0, 1.0, by_step(changes))


def attempts(jobs: Sequence[str], patches: Patches) -> dict[str, Run | str]:
    """On the same two ranks. In place of a run is the error with which a patch stopped it."""

    def attempt(words: str) -> Step | str:
        try:
            return _step(words, folder / words)
        except GradfixError as error:
            stops.clear()
            return str(error)

    folder = new_folder()
    ranks = run_patched(lambda: [*map(attempt, jobs)], 2, patches, timeout=300, idle=10)
    return {
        words: steps[0] if isinstance(steps[0], str) else Run(steps, (), _reference(words))
        for words, steps in zip(jobs, zip(*ranks, strict=True), strict=True)
    }


def run(_: Layout | None, patches: Patches, words: str) -> Run:
    if job_of(words)[0].architecture:  # once here, not once in each rank
        importlib.import_module("transformers.models.qwen3.modeling_qwen3")
    folder = new_folder()
    size = job_of(words)[0].layout.world_size
    ranks = run_patched(lambda: (_step(words, folder), status()), size, patches, idle=10)
    steps, statuses = zip(*ranks, strict=True)
    return Run(steps, statuses, _reference(words))
