"""Three updates of DeepSpeed's Muon or AdamW against plain torch.

A job has the words of `accumulation`, and these: "muon", "clips", "single" for no accumulation,
"all_reduce" for no reduce-scatter, "alone" for one rank, and "resumes" for a last step from a
checkpoint. In place of gradients, a run has each step's change of the weights.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from .. import status
from ..compare.step import Step
from ..harness.accelerator import on_device
from ..harness.deepspeed.drivers import DRIVERS
from ..harness.deepspeed.job import LR, STEPS, EngineJob, Place
from ..harness.deepspeed.muon import muon_update, use_exact_kernels
from ..harness.deepspeed.reference import Tensors, by_step, subject_of
from ..harness.deepspeed.training import Training
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched
from ..patching.context import GradfixError, stops
from . import accumulation

_OWN_WORDS = {"muon", "clips", "single", "all_reduce", "alone", "resumes"}
_BETA, _THRESHOLD = 0.75, 1.0
_ADAM = {"betas": (0.5, 0.75), "eps": 0.25}  # with so large an epsilon, Adam shows a factor
_SHAPES = {"first": (11, 5), "bias": (7,), "cut": (11, 5), "last": (11, 5)}
"""Partitions are padded, and end inside a matrix. gloo gathers only matrices of one shape."""


class _Matrices(nn.Module):
    """As the linear model: no dtype rounds its gradient, of which the last step's is clipped."""

    def __init__(self) -> None:
        super().__init__()
        for name, shape in _SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, place: Place) -> Tensor:
        generator = torch.Generator().manual_seed(place.seed)
        terms = [
            (each.float() * on_device(torch.randint(-3, 4, each.shape, generator=generator))).sum()
            for each in self.parameters()
        ]
        total = torch.stack(terms).sum()
        return 1 + total * (place.weight / 64 + 0 * total.detach())  # a NaN in a weight shows


class _Subject:
    def build(self, replica: int | None) -> nn.Module:
        return _Matrices()

    def loss(self, call: Callable[..., Tensor], model: Any, place: Place) -> Tensor:
        return call(place)

    def name_in_whole(self, name: str, replica: int) -> str:
        return name


def _subject_of(job: EngineJob) -> Any:
    return subject_of(job) if job.architecture else _Subject()


def job_of(words: str) -> EngineJob:
    given = words.split()
    others = " ".join(word for word in given if word not in _OWN_WORDS)
    job = accumulation.job_of(others, Layout() if "alone" in given else None)
    scatters = "all_reduce" not in given and (
        job.stage < 3 or "muon" not in given
    )  # ZeRO-3 refuses Muon with it
    settings = {"lr": LR, "weight_decay": 0.0, "torch_adam": True, **_ADAM}
    muon = {"type": "Muon", "params": {**settings, "momentum": _BETA}}
    config = {
        **job.config,
        "zero_optimization": {**job.config["zero_optimization"], "reduce_scatter": scatters},
        "optimizer": muon if "muon" in given else {"type": "AdamW", "params": settings},
    }
    return dataclasses.replace(
        job,
        config=config,
        driver="resumes" if "resumes" in given else job.driver,
        clips="clips" in given,
        micro_batches=1 if "single" in given else 4,
    )


def _has_muon(job: EngineJob) -> bool:
    return bool(job.config["optimizer"]["type"] == "Muon")


class _Training(Training):
    def __init__(self, job: EngineJob) -> None:
        super().__init__(job, _THRESHOLD * job.clips, _subject_of(job))

    def engine(self, accumulation: int) -> Any:
        self.split_over_tp()
        if _has_muon(self.job):
            use_exact_kernels()
        trained, config = [*self.model.parameters()], self.config(accumulation)
        return deepspeed.initialize(model=self.model, model_parameters=trained, config=config)[0]


def _resumes(training: Training) -> None:
    folder = tempfile.TemporaryDirectory(prefix="mcore-gradfix-")
    torch.distributed.broadcast_object_list(path := [folder.name])
    training.note_weights(engine := training.engine(training.job.micro_batches))
    for step in range(STEPS):
        if step == STEPS - 1:
            engine.save_checkpoint(path[0])
            training.model = on_device(training.subject.build(training.replica))
            engine = training.engine(training.job.micro_batches)
            engine.load_checkpoint(path[0])
        for place in training.places(step):
            engine.backward(training.loss(engine, place))
            engine.step()
        training.note_weights(engine)


def updates_on_this_rank(job: EngineJob) -> Step:
    (DRIVERS | {"resumes": _resumes})[job.driver](training := _Training(job))
    return Step(torch.distributed.get_rank(), training.losses[0], 1.0, by_step(training.applied()))


def _in_plain_torch(job: EngineJob) -> Step:
    subject, updates, losses = _subject_of(job), [], []
    zero = job.config["zero_optimization"]
    has_fp32_grads = not job.stage or "offload_optimizer" in zero or "data_types" in job.config
    dtype = getattr(torch, "float32" if has_fp32_grads else job.dtype)
    weights = dict(on_device(model := subject.build(None)).named_parameters())
    momenta = {
        name: torch.zeros_like(each, dtype=dtype)
        for name, each in weights.items()
        if _has_muon(job) and each.dim() > 1 and "embed" not in name and "lm_head" not in name
    }
    others = [each for name, each in weights.items() if name not in momenta]
    adam = torch.optim.Adam(others, LR, **_ADAM)  # type: ignore[arg-type]
    for step in range(STEPS):
        before = {name: each.detach().clone() for name, each in weights.items()}
        model.zero_grad()
        places = [Place(step, n, r) for n in range(job.micro_batches) for r in range(job.layout.dp)]
        for place in places:
            losses.append(subject.loss(model, model, place))
            (losses[-1] / len(places)).backward()
        if job.clips:
            nn.utils.clip_grad_norm_(weights.values(), _THRESHOLD)
        adam.step()
        for name, momentum in momenta.items():
            update = muon_update(weights[name].grad.to(dtype), momentum, _BETA)
            weights[name].data.sub_(update, alpha=LR)
        moved: Tensors = {n: (before[n] - w.data).cpu().double() / LR for n, w in weights.items()}
        updates.append(moved)
    return Step(0, losses[0].item(), 1.0, by_step(updates))


@functools.cache
def reference_of(words: str) -> Step:
    return run_patched(lambda: _in_plain_torch(job_of(words)), 1, None)[0]


def attempts(jobs: Sequence[str], patches: Patches) -> dict[str, Run | str]:
    """On the same two ranks. In place of a run is the error that ended it."""

    def attempt(words: str) -> Step | str:
        try:
            return updates_on_this_rank(job_of(words))
        except GradfixError as error:
            stops.clear()
            return str(error)

    ranks = run_patched(lambda: [*map(attempt, jobs)], 2, patches, timeout=300, idle=10)
    return {
        words: steps[0] if isinstance(steps[0], str) else Run(steps, (), reference_of(words))
        for words, steps in zip(jobs, zip(*ranks, strict=True), strict=True)
    }


def run(_: Layout | None, patches: Patches, words: str) -> Run:
    job = job_of(words)
    ranks = run_patched(
        lambda: (updates_on_this_rank(job), status()), job.layout.world_size, patches, idle=10
    )
    steps, statuses = zip(*ranks, strict=True)
    return Run(steps, statuses, reference_of(words))
