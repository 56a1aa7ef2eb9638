"""The steps that DeepSpeed's ranks applied, beside those of plain torch."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import status
from ...compare.shards import shard_of
from ...compare.step import Step
from ..limits import bounded
from ..runs import Patches, Run, run_patched
from .drivers import DRIVERS
from .job import STEPS, EngineJob
from .reference import Reference, Tensors, by_step, norm_of, prefix_of
from .training import Training

Drive = Callable[[Training], None]


class Trained(NamedTuple):
    applied: list[Tensors]
    loss: float


def on_deepspeed(
    job: EngineJob,
    reference: Reference,
    patches: Patches,
    drive: Drive | None = None,
    **limits: Any,
) -> Run:
    work = bounded(lambda: (train(job, reference, drive), status()))
    ranks, statuses = zip(*run_patched(work, job.layout.world_size, patches, **limits), strict=True)
    return as_run(job, reference, ranks, statuses)


def train(job: EngineJob, reference: Reference, drive: Drive | None = None) -> Trained:
    """This rank's part."""
    training = Training(job, reference.threshold if job.clips else 0.0)
    (drive or DRIVERS[job.driver])(training)
    first_losses = training.losses[: len(training.losses) // STEPS]
    return Trained(training.applied(), statistics.fmean(first_losses))


def as_run(
    job: EngineJob, reference: Reference, ranks: Sequence[Trained], statuses: Sequence[Any]
) -> Run:
    """Gradients are named by their step, as in `step2.first.weight`.

    The norm is the one by which the last step was really clipped, whatever DeepSpeed logs. Without
    clipping it is that step's own.
    """
    loss, last = statistics.fmean(each.loss for each in ranks), reference.gradients(STEPS - 1)
    steps = []
    for rank, ((*unclipped, clipped), _) in enumerate(ranks):
        whole = (shard_of(last[name], name, part.shape, rank) for name, part in clipped.items())
        kept = norm_of(clipped.values()) / norm_of(whole)
        implied = reference.threshold / kept if kept else math.inf
        norm = implied if job.clips else kept * norm_of(last.values())
        steps.append(Step(rank, loss, norm, by_step(unclipped)))
    return Run(steps, statuses, reference.as_step())


def shares(run: Run, reference: Reference, step: int) -> tuple[float, ...]:
    """How often each micro-batch counts in a step, and then the step before, by least squares."""
    prefix, rows = prefix_of(step), []
    sources = [*reference.parts[step], *([reference.gradients(step - 1)] if step else [])]
    for rank in run.steps:
        for key, applied in rank.grads.items():
            if (name := key.removeprefix(prefix)) != key:
                parts = (shard_of(each[name], name, applied.shape, rank.rank) for each in sources)
                rows.append(torch.stack([*parts, applied]).flatten(1))
    table = torch.cat(rows, 1)
    known, applied = table[:-1], table[-1]
    return tuple((torch.linalg.pinv(known @ known.T) @ (known @ applied)).tolist())
