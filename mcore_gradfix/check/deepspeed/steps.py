"""A job's steps in plain torch, beside those that DeepSpeed's ranks applied."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ... import PatchStatus, status
from ...compare.shards import shard_of
from ...compare.step import Step
from ...harness.runs import Patches, Run, run_patched
from ..limits import bounded
from .drivers import DRIVERS
from .job import STEPS, Job, Place
from .subject import subject_of
from .training import LR, Tensors, Training

_HEADROOM = 2  # of the clipping threshold over the norms of the steps that are not to be clipped

Drive = Callable[[Training], None]


class Trained(NamedTuple):
    applied: list[Tensors]
    loss: float
    statuses: dict[str, PatchStatus]


@dataclass(frozen=True)
class Reference:
    parts: Sequence[Sequence[Tensors]]
    """For each step, what each micro-batch adds to its gradient, with all replicas together."""
    loss: float
    """Of the first step."""
    weights: Tensors
    """After the last."""

    def gradients(self, step: int) -> Tensors:
        return _added_up(self.parts[step])

    @property
    def threshold(self) -> float:
        return _HEADROOM * max(_norm(self.gradients(step).values()) for step in range(STEPS - 1))

    def resolution(self) -> dict[str, float]:
        """The relative error of reading each gradient from the change in its fp32 weights."""
        eps = torch.finfo(torch.float32).eps
        rounding = _by_step([{n: eps * w / LR for n, w in self.weights.items()}] * (STEPS - 1))
        grads = self.as_step().grads
        return {n: _norm([each]) / (_norm([grads[n]]) or 1) for n, each in rounding.items()}

    def as_step(self) -> Step:
        steps = [self.gradients(step) for step in range(STEPS)]
        return Step(0, self.loss, _norm(steps[-1].values()), _by_step(steps[:-1]))


def plain_torch(job: Job, **limits: Any) -> Reference:
    """One process, no DeepSpeed. The model runs in the job's dtype, from fp32 weights."""

    def on_one_rank() -> Reference:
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
        return Reference(parts, statistics.fmean(first), masters)

    return run_patched(bounded(on_one_rank), 1, None, **limits)[0]


def on_deepspeed(
    job: Job, reference: Reference, patches: Patches, drive: Drive | None = None, **limits: Any
) -> Run:
    work = functools.partial(train, job, reference, drive)
    return as_run(job, reference, run_patched(bounded(work), job.layout.world_size, patches, **limits))


def train(job: Job, reference: Reference, drive: Drive | None = None) -> Trained:
    """This rank's part."""
    training = Training(job, reference.threshold if job.clips else 0.0)
    (drive or DRIVERS[job.driver])(training)
    first_losses = training.losses[: len(training.losses) // STEPS]
    return Trained(training.applied(), statistics.fmean(first_losses), status())


def as_run(job: Job, reference: Reference, ranks: Sequence[Trained]) -> Run:
    """Gradients are named by their step, as in `step2.first.weight`.

    The norm is the one by which the last step was really clipped, whatever DeepSpeed logs. Without
    clipping it is that step's own.
    """
    loss, last = statistics.fmean(each.loss for each in ranks), reference.gradients(STEPS - 1)
    steps = []
    for rank, ((*unclipped, clipped), _, _) in enumerate(ranks):
        whole = (shard_of(last[name], name, part.shape, rank) for name, part in clipped.items())
        kept = _norm(clipped.values()) / _norm(whole)
        implied = reference.threshold / kept if kept else math.inf
        norm = implied if job.clips else kept * _norm(last.values())
        steps.append(Step(rank, loss, norm, _by_step(unclipped)))
    return Run(steps, [each.statuses for each in ranks], reference.as_step())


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
