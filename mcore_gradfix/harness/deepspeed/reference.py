"""A job's steps in plain torch, in one process."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...compare.step import Step
from ..accelerator import on_device
from ..limits import bounded
from ..runs import run_patched
from .job import LR, STEPS, EngineJob, Place
from .linear_model import Linear

_HEADROOM = 5  # of the threshold over the other steps' norms, so that a factor of 4 is not clipped

Tensors = dict[str, torch.Tensor]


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
        return _HEADROOM * max(norm_of(self.gradients(step).values()) for step in range(STEPS - 1))

    def resolution(self) -> dict[str, float]:
        """The relative error of reading each gradient from the change in its fp32 weights."""
        eps = torch.finfo(torch.float32).eps
        rounding = by_step([{n: eps * w / LR for n, w in self.weights.items()}] * (STEPS - 1))
        grads = self.as_step().grads
        return {n: norm_of([each]) / (norm_of([grads[n]]) or 1) for n, each in rounding.items()}

    def as_step(self) -> Step:
        steps = [self.gradients(step) for step in range(STEPS)]
        return Step(0, self.loss, norm_of(steps[-1].values()), by_step(steps[:-1]))


def subject_of(job: EngineJob) -> Any:
    """What the job trains. Its methods are those of `Linear`."""
    if job.architecture is None:
        return Linear(job)
    from .language_model import LanguageModel  # it imports transformers

    return LanguageModel(job.architecture)


def plain_torch(job: EngineJob, **limits: Any) -> Reference:
    """One process, no DeepSpeed. The model runs in the job's dtype, from fp32 weights."""

    def on_one_rank() -> Reference:
        subject, dp = subject_of(job), job.layout.dp
        model = on_device(subject.build(None)).to(getattr(torch, job.dtype))
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        masters = {name: each.detach().cpu().float().clone() for name, each in trained.items()}
        parts, losses = [], []

        def gradient(place: Place) -> Tensors:
            losses.append(loss := subject.loss(model, model, place))
            share = loss / job.window(place.step)
            found = torch.autograd.grad(share, [*trained.values()], materialize_grads=True)
            return {name: g.cpu().double() / dp for name, g in zip(trained, found, strict=True)}

        for step in range(STEPS):
            places = [[Place(step, n, r) for r in range(dp)] for n in range(job.window(step))]
            parts.append([_added_up([*map(gradient, replicas)]) for replicas in places])
            for name, grad in _added_up(parts[-1]).items():
                trained[name].data.copy_(masters[name].sub_(grad.float(), alpha=LR))
        first = (loss.item() for loss in losses[: dp * job.micro_batches])
        return Reference(parts, statistics.fmean(first), masters)

    return run_patched(bounded(on_one_rank), 1, None, **limits)[0]


def prefix_of(step: int) -> str:
    return f"step{step + 1}."


def by_step(steps: Sequence[Tensors]) -> Tensors:
    return {
        prefix_of(n) + name: each for n, step in enumerate(steps) for name, each in step.items()
    }


def _added_up(parts: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]}


def norm_of(tensors: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(each.norm()) for each in tensors))
