"""Plan the check of a DeepSpeed config. Its reference is plain torch, and a run is three steps."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from deepspeed.runtime.constants import GRADIENT_CLIPPING_DEFAULT

from ....compare.diagnosis import NORM, Judge
from ....compare.difference import TOLERANCE, Difference
from ....compare.rounding import Tolerances
from ....compare.rows import Measure, Measures
from ....harness import accelerator
from ....harness.deepspeed.job import STEPS, EngineJob
from ....harness.deepspeed.reference import plain_torch
from ....harness.deepspeed.steps import on_deepspeed, shares
from ....harness.deepspeed.updates import Rule
from ....harness.layout import places
from ....harness.runs import Patches, Run
from ...experiment import Plan
from ...results import Change, Description, Shares, UnjudgedSetting, Wording
from .config import TinyConfig
from .options import DRIVERS, DeepSpeedOptions
from .own_optimizer import OwnOptimizer, rule_of

_ROUNDINGS = 8  # of a gradient, in accumulation and reduction and a second step
_OF_THE_OPTIMIZER = "the optimizer's kernels, and the learning rate's schedule"
_TRY_IT = "compare two short runs with `mcore-gradfix record` and `diff`, or pass --gradients-only"
_OF_A_REAL_MODEL = 1e-3  # its second step starts from weights that rounding has moved


@contextlib.contextmanager
def plan(
    name: str, config: TinyConfig, job: EngineJob, file: Any, options: DeepSpeedOptions, *_: Any
) -> Iterator[Plan]:
    """`file` is the user's `config.json`, if there is one."""
    threshold = config.get("gradient_clipping")
    clips = (GRADIENT_CLIPPING_DEFAULT if threshold is None else threshold) > 0
    architecture, shrunk = job.architecture, tuple[Change, ...]()
    if file or architecture:
        from .architecture import preload, tiny_architecture  # it imports transformers

        if file:
            architecture, shrunk = tiny_architecture(file, job.layout)
        preload(architecture)
    job = dataclasses.replace(job, clips=clips, architecture=architecture)
    unused = ["parameters that some micro-batches do not use"] * (not options.unused_parameters)
    each = f"{job.micro_batches} micro-batch{'es' * (job.micro_batches > 1)} a step"
    how = ", ".join((f"ZeRO-{job.stage}", *["offload"] * config.offloads, job.dtype))
    trainer = f"{DRIVERS[job.driver]}, with {each}, against plain torch"
    rule = rule_of(config)
    unjudged = [*map(UnjudgedSetting, config.not_run)]
    if not (rule or options.gradients_only):
        what = f"the update by {config.get('optimizer.type')!s:.40}, whose kernel needs a device"
        unjudged.append(UnjudgedSetting(what, _TRY_IT))
    about = Description(
        model=name,
        model_type=architecture["model_type"] if architecture else None,
        layout=job.layout,
        settings=_settings(job),
        wording=Wording(how, trainer, before_a_change="", config="the DeepSpeed config"),
        shrunk=shrunk,
        changed=tuple(config.changed),
        left_out=(*config.left_out, _OF_THE_OPTIMIZER, *unused),
        unjudged=tuple(unjudged),
    )
    yield _AgainstPlainTorch(job, about, options.device, rule)


def _settings(job: EngineJob) -> dict[str, Any]:
    return {
        "deepspeed": job.config,
        "zero_stage": job.stage,
        "dtype": job.dtype,
        "driver": job.driver,
        "trainer": DRIVERS[job.driver],
        "micro_batches": job.micro_batches,
        "clips": job.clips,
    }


class _AgainstPlainTorch(Plan):
    packages = ("deepspeed", "accelerate")

    def __init__(self, job: EngineJob, about: Description, device: str, rule: Rule | None) -> None:
        self._job, self.about, self._device, self._rule = job, about, device, rule
        self._tolerance = _tolerance(job, device)

    def reference(self, patches: Patches, **limits: Any) -> Judge:
        self._plain = plain = plain_torch(self._job, **limits)
        each = {name: self._tolerance + more for name, more in plain.resolution().items()}
        allowed, layout = Tolerances(self._tolerance, each), self._job.layout
        return Judge(plain.as_step(), allowed, layout.axes, places(layout), self._job.micro_batches)

    def run(self, judge: Judge, patches: Patches, **limits: Any) -> Run:
        return on_deepspeed(self._job, self._plain, patches, **limits)

    def updates(self) -> OwnOptimizer | None:
        tolerance = functools.partial(_tolerance, device=self._device)
        return OwnOptimizer(self._job, self._rule, tolerance) if self._rule else None

    def measure(self, judge: Judge, run: Run) -> Measures:
        measures = judge.measure(run.steps)
        are_right = all(found.ok for key, found in measures.items() if key != NORM)
        return {**measures, NORM: self._norm(run, are_right)}

    def _norm(self, run: Run, gradients_are_right: bool) -> Measure:
        """It is of the last step, which the judge does not see."""
        found = [Difference.between(rank.grad_norm, run.reference.grad_norm) for rank in run.steps]
        rank = max(range(len(found)), key=lambda r: (math.isnan(found[r].error), found[r].error))
        why = "clips by another norm" if gradients_are_right else "follows from the gradients"
        is_off = not found[rank].error <= self._tolerance
        agree = max(each.ratio for each in found) - min(each.ratio for each in found)
        figures = found[rank].ratio, found[rank].error, self._tolerance
        return Measure(
            *figures, NORM, rank, int(is_off), agree <= self._tolerance, why if is_off else None
        )

    def describe(self, judge: Judge, runs: Mapping[str, Run]) -> Description:
        count = self._job.micro_batches
        each = tuple(
            Shares(name, step + 1, found[:count], found[count] if step else None)
            for name, run in runs.items()
            for step in range(STEPS - 1)
            for found in [shares(run, self._plain, step)]
        )
        return dataclasses.replace(self.about, shares=each)


def _tolerance(job: EngineJob, device: str) -> float:
    config: Mapping[str, Any] = job.config
    autocast = config.get("torch_autocast") or {}
    named = (job.dtype, config.get("communication_data_type"))
    words = " ".join(map(str, (*named, autocast.get("enabled") and autocast.get("dtype", "bf16"))))
    dtype = torch.bfloat16 if "bf" in words else torch.half if "16" in words else torch.float
    least = max(_OF_A_REAL_MODEL, accelerator.tolerance(device)) if job.architecture else TOLERANCE
    return max(least, _ROUNDINGS * torch.finfo(dtype).eps / (1 if job.architecture else 4))
