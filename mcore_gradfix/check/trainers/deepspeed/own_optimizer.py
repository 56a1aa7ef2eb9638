"""Judge what the config's own optimizer does to the weights, also after a resume.

Adam hides a factor on the gradient, so this run stands beside the one under SGD. The reference is
plain torch, since some releases are wrong on one rank too. The model makes its own gradients.
"""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .... import status
from ....compare.shards import shard_of
from ....harness.deepspeed.job import TINY_QWEN3, EngineJob
from ....harness.deepspeed.updates import Course, Rule, in_plain_torch, on_this_rank
from ....harness.layout import Layout
from ....harness.limits import bounded
from ....harness.runs import Patches, run_patched
from ...updates.runs import Taken, UpdateRuns
from ...updates.trajectory import Tensors, Trajectory
from .config import TinyConfig

_BUILD_THEIR_OWN_ENGINE = ("trainer", "accelerate", "pipeline")
_PRECISIONS = ("fp16", "bf16", "torch_autocast", "data_types", "communication_data_type")


def rule_of(config: TinyConfig) -> Rule | None:
    """A config that names no optimizer gets AdamW, as from `Trainer`."""
    kind = str(config.get("optimizer.type") or "adamw").lower()
    if kind not in ("adam", "adamw", "muon"):
        return None
    given = {
        name: value
        for name in ("momentum", "betas", "eps", "weight_decay")
        if (value := config.get(f"optimizer.params.{name}")) is not None
    }
    decouples = kind == "adamw" or config.get("optimizer.params.adam_w_mode") is not False
    return Rule(kind == "muon", decouples_decay=decouples, **given)


class OwnOptimizer(UpdateRuns):
    def __init__(self, job: EngineJob, rule: Rule, tolerance: Callable[[EngineJob], float]) -> None:
        """Only Muon cares for accumulation, which the run under SGD drives as the job does."""
        self._rule, self.job = rule, EngineJob(config=job.config, micro_batches=1, clips=job.clips)
        if rule.is_muon:
            driver = "prescaled" if job.driver in _BUILD_THEIR_OWN_ENGINE else job.driver
            self.job = dataclasses.replace(self.job, micro_batches=job.micro_batches, driver=driver)
        if job.layout.tp > 1:
            # Both rules blow up the rounding in a real model's smallest gradients.
            self._rule = dataclasses.replace(rule, eps=max(rule.eps, 0.25))
            in_fp32 = {key: each for key, each in job.config.items() if key not in _PRECISIONS}
            self.job = dataclasses.replace(
                self.job, config=in_fp32, layout=Layout(tp=2), architecture=TINY_QWEN3
            )
        self._tolerance = tolerance(self.job)

    @property
    def tolerance(self) -> float:
        return self._tolerance

    def reference(self, patches: Patches, **limits: Any) -> Trajectory:
        work = bounded(lambda: in_plain_torch(self.job, self._rule))
        (course,) = run_patched(work, 1, None, **limits)
        start, is_muons = course.weights[0], self._rule.gives_to_muon
        rules = {name: "Muon" if is_muons(name, each) else "Adam" for name, each in start.items()}
        return dataclasses.replace(_trajectory(course, start, 0), start=start, rules=rules)

    def run(self, reference: Trajectory, patches: Patches, **limits: Any) -> Taken:
        with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
            work = bounded(lambda: (*on_this_rank(self.job, self._rule, Path(folder)), status()))
            found = run_patched(work, self.job.layout.world_size, patches, **limits)
        whole, resumed, statuses = zip(*found, strict=True)

        def trajectories(courses: Any) -> list[Trajectory]:
            return [_trajectory(each, reference.start, rank) for rank, each in enumerate(courses)]

        error = next((each for each in resumed if isinstance(each, str)), None)
        return Taken(trajectories(whole), statuses, error or trajectories(resumed))


def _trajectory(course: Course, wholes: Tensors, rank: int) -> Trajectory:
    numbered = {name: torch.arange(each.numel()).view(each.shape) for name, each in wholes.items()}
    places = {
        name: shard_of(numbered[name], name, each.shape, rank).flatten()
        for name, each in course.weights[0].items()
    }
    weights: list[Tensors] = [{n: w.flatten() for n, w in each.items()} for each in course.weights]
    return Trajectory(places, weights, course.state)
