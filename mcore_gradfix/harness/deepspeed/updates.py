"""What DeepSpeed's own Adam or Muon does to the weights in three steps, and after a resume."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
from torch import nn

from ..accelerator import on_device
from ..optimizer_state import OptimizerState, state_of
from .drivers import DRIVERS
from .job import LR, STEPS, EngineJob, Place
from .matrices import THRESHOLD, Matrices
from .muon import muon_update, use_exact_kernels
from .reference import Tensors, subject_of
from .training import Training


@dataclass(frozen=True)
class Rule:
    """Under Muon, Adam has the weights that are no matrices, and the embeddings."""

    is_muon: bool = False
    momentum: float = 0.95
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decouples_decay: bool = True
    has_groups: bool = False
    """The bias and the last weight then have a group of their own, with half the rate."""

    def groups(self, named: Iterable[tuple[str, Any]]) -> list[Any]:
        weights = dict(named)
        if not self.has_groups:
            return [*weights.values()]
        slower = [weights.pop("bias"), weights.pop("last")]
        return [
            {"params": [*weights.values()]},
            {"params": slower, "lr": LR / 2, "weight_decay": 0},
        ]

    def gives_to_muon(self, name: str, weight: Any) -> bool:
        return self.is_muon and weight.dim() > 1 and "embed" not in name and "lm_head" not in name

    @property
    def adam(self) -> dict[str, Any]:
        return {"lr": LR, "betas": self.betas, "eps": self.eps, "weight_decay": self.weight_decay}

    @property
    def section(self) -> dict[str, Any]:
        """Of DeepSpeed's config. torch's kernel stands in for the fused ones."""
        params = {**self.adam, "torch_adam": True, "adam_w_mode": self.decouples_decay}
        if self.is_muon:
            return {"type": "Muon", "params": {**params, "momentum": self.momentum}}
        return {"type": "Adam", "params": params}


class Course(NamedTuple):
    weights: list[Tensors]
    """Before each step, and after the last."""
    state: OptimizerState | None = None
    """Before the last step."""

    @property
    def changes(self) -> list[Tensors]:
        """Of each step, over the learning rate."""
        steps = itertools.pairwise(self.weights)
        return [{name: (a[name] - b[name]) / LR for name in a} for a, b in steps]


def _subject_of(job: EngineJob) -> Any:
    return subject_of(job) if job.architecture else Matrices()


class _Training(Training):
    def __init__(self, job: EngineJob, rule: Rule) -> None:
        super().__init__(job, THRESHOLD * job.clips, _subject_of(job))
        self._rule = rule
        self.checkpoint: Path | None = None
        self.states: list[OptimizerState] = []

    def engine(self, accumulation: int) -> Any:
        self.split_over_tp()
        if self._rule.is_muon:
            use_exact_kernels()
        config = {**self.config(accumulation), "optimizer": self._rule.section}
        trained = self._rule.groups(self.model.named_parameters())
        return deepspeed.initialize(model=self.model, model_parameters=trained, config=config)[0]

    def note_weights(self, engine: Any) -> None:
        super().note_weights(engine)
        if self.checkpoint and len(self.weights) in (STEPS, STEPS + 2):
            self.states.append(state_of([getattr(engine.optimizer, "optimizer", engine.optimizer)]))
        if self.checkpoint and len(self.weights) == STEPS:
            engine.save_checkpoint(self.checkpoint)

    def steps(self, engine: Any) -> Any:
        if not self.weights:
            yield from super().steps(engine)
            return
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # older releases predate that default
        engine.load_checkpoint(self.checkpoint)
        self.note_weights(engine)
        yield self.places(STEPS - 1)
        self.note_weights(engine)


def on_this_rank(
    job: EngineJob, rule: Rule, checkpoint: Path | None = None
) -> tuple[Course, Course | str | None]:
    """With a folder for a `checkpoint`, a new engine takes the last step again from there.

    That is the second course, or the error with which it failed.
    """
    training = _Training(job, rule)
    training.checkpoint = checkpoint
    DRIVERS[job.driver](training)
    whole = Course([*training.weights], *training.states)
    if checkpoint is None:
        return whole, None
    training.model = on_device(training.subject.build(training.replica))
    try:
        DRIVERS[job.driver](training)
    except Exception as error:
        return whole, f"{type(error).__name__}: {error}"
    return whole, Course(training.weights[-2:], training.states[-1])


def in_plain_torch(job: EngineJob, rule: Rule) -> Course:
    subject, course = _subject_of(job), Course([])
    weights = dict(on_device(model := subject.build(None)).named_parameters())
    offloads = "offload_optimizer" in job.config.get("zero_optimization", {})
    is_in_fp32 = not job.stage or offloads or "data_types" in job.config
    dtype = getattr(torch, "float32" if is_in_fp32 else job.dtype)  # as ZeRO keeps the momentum
    momenta = {
        name: torch.zeros_like(each, dtype=dtype)
        for name, each in weights.items()
        if rule.gives_to_muon(name, each)
    }
    others = rule.groups(each for each in weights.items() if each[0] not in momenta)
    adam = (torch.optim.AdamW if rule.decouples_decay else torch.optim.Adam)(others, **rule.adam)

    def note_weights() -> None:
        course.weights.append(
            {n: w.data.to("cpu", torch.double, copy=True) for n, w in weights.items()}
        )

    note_weights()
    for step in range(STEPS):
        model.zero_grad()
        places = [Place(step, n, r) for n in range(job.micro_batches) for r in range(job.layout.dp)]
        for place in places:
            (subject.loss(model, model, place) / len(places)).backward()
        if job.clips:
            nn.utils.clip_grad_norm_(weights.values(), THRESHOLD)
        adam.step()
        for name, momentum in momenta.items():
            update = muon_update(weights[name].grad.to(dtype), momentum, rule.momentum)
            weights[name].data.mul_(1 - LR * rule.weight_decay).sub_(update, alpha=LR)
        note_weights()
    return course
