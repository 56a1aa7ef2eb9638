"""Check a DeepSpeed config on its real engine, which has to be imported on its CPU accelerator."""

import dataclasses
import importlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime.constants import GRADIENT_CLIPPING_DEFAULT

from .. import PatchStatus
from ..compare.diagnosis import NORM, Judge
from ..compare.difference import TOLERANCE, Difference
from ..compare.rounding import Tolerances
from ..compare.rows import Measure, Measures
from ..harness import accelerator
from ..harness.layout import places
from ..harness.runs import Patches, Run
from ..patching.introspection import installed_version
from .deepspeed.job import STEPS, Job
from .deepspeed.options import DRIVERS, DeepSpeedOptions
from .deepspeed.plan import Plan
from .deepspeed.reference import plain_torch
from .deepspeed.steps import on_deepspeed, shares
from .experiment import Experiment, Progress
from .report import Change, Report, Shares
from .runs import RunCrashed, explaining
from .unjudged import Unjudged

_PACKAGES = ("mcore-gradfix", "deepspeed", "accelerate", "transformers", "torch")
_ROUNDINGS = 8  # of a gradient, in accumulation and reduction and a second step
_OF_A_REAL_MODEL = 1e-3  # its second step starts from weights that rounding has moved


def check(plan: Plan, options: DeepSpeedOptions, progress: Progress) -> Report:
    threshold = GRADIENT_CLIPPING_DEFAULT if plan.threshold is None else plan.threshold
    job = dataclasses.replace(plan.job, clips=threshold > 0)
    shrunk: tuple[Change, ...] = ()
    if plan.model is not None:
        from .deepspeed.language_model import tiny_architecture

        architecture, shrunk = tiny_architecture(plan.model, job.layout)
        job = dataclasses.replace(job, architecture=architecture)
    experiment = _OnDeepSpeed(job, options, progress)
    report = experiment.report(
        plan.name,
        model_type=job.architecture["model_type"] if job.architecture else None,
        settings={**_settings(job), "patches": options.patches},
        shrunk=shrunk,
        changed=tuple(plan.changed),
        left_out=plan.left_out,
        unjudged=map(Unjudged, plan.not_run),
    )
    versions = {name: version for name in _PACKAGES if (version := installed_version(name))}
    return dataclasses.replace(report, versions=versions, shares=experiment.shares())


def _settings(job: Job) -> dict[str, Any]:
    return {
        "deepspeed": job.config,
        "zero_stage": job.stage,
        "dtype": job.dtype,
        "driver": job.driver,
        "trainer": DRIVERS[job.driver],
        "micro_batches": job.micro_batches,
        "clips": job.clips,
    }


class _OnDeepSpeed(Experiment):
    """Its reference is plain torch, and a run is several steps."""

    def __init__(self, job: Job, options: DeepSpeedOptions, progress: Progress) -> None:
        self._tiny, self._layout, self._options, self._progress = job, job.layout, options, progress
        self._statuses, self._crashes, self._warnings = [], {}, ()
        self._runs: dict[str, Run] = {}
        if job.architecture:  # once here, not once in each rank
            importlib.import_module(f"{__package__}.deepspeed.language_model").preload(job)
        progress("plain torch")
        with explaining("the run in plain torch", 1, options) as limits:
            self._plain = plain_torch(job, **limits)
        reference, self._tolerance = self._plain.as_step(), _tolerance(job, options.device)
        each = {name: self._tolerance + more for name, more in self._plain.resolution().items()}
        allowed = Tolerances(self._tolerance, each)
        sizes, ranks = job.layout.axes, places(job.layout)
        self._judge = Judge(reference, allowed, sizes, ranks, job.micro_batches)

    def _attempt(
        self, name: str, patches: Patches, seen: list[PatchStatus] | None = None
    ) -> Measures | None:
        self._progress(f"DeepSpeed, {name}")
        try:
            with explaining(f"the {name} run", self._layout.world_size, self._options) as limits:
                run = self._runs[name] = on_deepspeed(self._tiny, self._plain, patches, **limits)
        except RunCrashed as crash:
            self._crashes[name] = crash
            return None
        if seen is not None:
            seen += [each for statuses in run.statuses for each in statuses.values()]
        measures = self._judge.measure(run.steps)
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

    def shares(self) -> tuple[Shares, ...]:
        count = self._tiny.micro_batches
        return tuple(
            Shares(name, step + 1, found[:count], found[count] if step else None)
            for name in ("unpatched", "patched")
            for step in range(STEPS - 1 if name in self._runs else 0)
            for found in [shares(self._runs[name], self._plain, step)]
        )


def _tolerance(job: Job, device: str) -> float:
    config: Mapping[str, Any] = job.config
    autocast = config.get("torch_autocast") or {}
    named = (job.dtype, config.get("communication_data_type"))
    words = " ".join(map(str, (*named, autocast.get("enabled") and autocast.get("dtype", "bf16"))))
    dtype = torch.bfloat16 if "bf" in words else torch.half if "16" in words else torch.float
    least = max(_OF_A_REAL_MODEL, accelerator.tolerance(device)) if job.architecture else TOLERANCE
    return max(least, _ROUNDINGS * torch.finfo(dtype).eps / (1 if job.architecture else 4))
