"""A job's steps in plain torch, beside those that DeepSpeed's ranks applied."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import status
from ...compare.shards import shard_of
from ...compare.step import Step
from ...harness.runs import Patches, Run, run_patched
from ..limits import bounded
from .drivers import DRIVERS
from .job import STEPS, Job, Place
from .subject import subject_of
from .training import LR, Tensors, Training

_HEADROOM = 2  # of the clipping threshold over the norms of the steps that are not to be clipped


@dataclass(frozen=True)
class Reference:
    parts: Sequence[Sequence[Tensors]]
    """For each step, what each micro-batch adds to its gradient, with all replicas together."""
    loss: float
    """Of the first step."""

    def gradients(self, step: int) -> Tensors:
        return _added_up(self.parts[step])

    @property
    def threshold(self) -> float:
        return _HEADROOM * max(_norm(self.gradients(step).values()) for step in range(STEPS - 1))

    def as_step(self) -> Step:
        steps = [self.gradients(step) for step in range(STEPS)]
        return Step(0, self.loss, _norm(steps[-1].values()), _by_step(steps[:-1]))


def plain_torch(job: Job, **limits: Any) -> Reference:
    """One process, no DeepSpeed. The model runs in the job's dtype, from fp32 weights."""

    def train() -> Reference:
        subject, dp = subject_of(job), job.layout.dp
        model = subject.build(None).to(getattr(torch, job.dtype))
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        masters = {name: each.detach().float().clone() for name, each in trained.items()}
        parts, losses = [], []

        def gradient(place: Place) -> Tensors:
            losses.append(loss := subject.loss(model, model, place))
            share = loss / job.micro_batches
            found = torch.autograd.grad(share, [*trained.values()], materialize_grads=True)
            return {name: grad.double() / dp for name, grad in zip(trained, found, strict=True)}

        for step in range(STEPS):
            places = [[Place(step, n, r) for r in range(dp)] for n in range(job.micro_batches)]
            parts.append([_added_up([*map(gradient, replicas)]) for replicas in places])
            for name, grad in _added_up(parts[-1]).items():
                trained[name].data.copy_(masters[name].sub_(grad.float(), alpha=LR))
        first = (loss.item() for loss in losses[: dp * job.micro_batches])
        return Reference(parts, statistics.fmean(first))

    return run_patched(bounded(train), 1, None, **limits)[0]


def on_deepspeed(
    job: Job,
    reference: Reference,
    patches: Patches,
    drive: Callable[[Training], None] | None = None,
    **limits: Any,
) -> Run:
    """Gradients are named by their step, as in `step2.first.weight`.

    The norm is the one by which the last step was really clipped, whatever DeepSpeed logs.
    """
    threshold = reference.threshold

    def train() -> Any:
        training = Training(job, threshold)
        (drive or DRIVERS[job.driver])(training)
        losses = training.losses[: len(training.losses) // STEPS]
        return training.applied(), statistics.fmean(losses), status()

    ranks = run_patched(bounded(train), job.layout.world_size, patches, **limits)
    loss, last = statistics.fmean(each for _, each, _ in ranks), reference.gradients(STEPS - 1)
    steps = []
    for rank, ((*unclipped, clipped), _, _) in enumerate(ranks):
        whole = _norm(shard_of(last[name], name, part.shape, rank) for name, part in clipped.items())
        kept = _norm(clipped.values()) / whole
        steps.append(Step(rank, loss, threshold / kept if kept else math.inf, _by_step(unclipped)))
    return Run(steps, [statuses for _, _, statuses in ranks], reference.as_step())


def shares(run: Run, reference: Reference, step: int) -> tuple[float, ...]:
    """How often each micro-batch counts in a step, and then the step before, by least squares."""
    prefix, rows = _prefix(step), []
    sources = [*reference.parts[step], *([reference.gradients(step - 1)] if step else [])]
    for rank in run.steps:
        for key, applied in rank.grads.items():
            if (name := key.removeprefix(prefix)) != key:
                parts = (shard_of(each[name], name, applied.shape, rank.rank) for each in sources)
                rows.append(torch.stack([*parts, applied]).flatten(1))
    table = torch.cat(rows, 1)
    known, applied = table[:-1], table[-1]
    return tuple((torch.linalg.pinv(known @ known.T) @ (known @ applied)).tolist())


def _prefix(step: int) -> str:
    return f"step{step + 1}."


def _by_step(steps: Sequence[Tensors]) -> Tensors:
    return {_prefix(n) + name: each for n, step in enumerate(steps) for name, each in step.items()}


def _added_up(parts: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]}


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(each.norm()) for each in tensors))
