"""Plan the check of a DeepSpeed config. Its reference is plain torch, and a run is three steps."""

import contextlib
import dataclasses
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
from ....harness.layout import places
from ....harness.runs import Patches, Run
from ...experiment import Plan
from ...results import Change, Description, Shares, UnjudgedSetting, Wording
from .config import TinyConfig
from .options import DRIVERS, DeepSpeedOptions
from .own_optimizer import OwnOptimizer, Updated, rule_of

_ROUNDINGS = 8  # of a gradient, in accumulation and reduction and a second step
_OF_THE_OPTIMIZER = "the optimizer's kernels, and the learning rate's schedule"
_RESUME = "save and resume a short run before the long one, or upgrade DeepSpeed"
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
    own = _OF_THE_OPTIMIZER if rule else "the optimizer's own rule, in whose place SGD ran"
    about = Description(
        model=name,
        model_type=architecture["model_type"] if architecture else None,
        layout=job.layout,
        settings=_settings(job),
        wording=Wording(how, trainer, before_a_change="", config="the DeepSpeed config"),
        shrunk=shrunk,
        changed=tuple(config.changed),
        left_out=(*config.left_out, own, *unused),
        unjudged=tuple(map(UnjudgedSetting, config.not_run)),
    )
    yield _AgainstPlainTorch(job, about, options.device, OwnOptimizer(job, rule) if rule else None)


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


@dataclasses.dataclass(frozen=True)
class _WithUpdates(Run):
    updated: Updated


class _AgainstPlainTorch(Plan):
    packages = ("deepspeed", "accelerate")

    def __init__(
        self, job: EngineJob, about: Description, device: str, own: OwnOptimizer | None
    ) -> None:
        self._job, self.about, self._device, self._own = job, about, device, own
        self._tolerance = _tolerance(job, device)

    def reference(self, patches: Patches, **limits: Any) -> Judge:
        self._plain = plain = plain_torch(self._job, **limits)
        if self._own:
            self._own.take_reference(**limits)
        each = {name: self._tolerance + more for name, more in plain.resolution().items()}
        allowed, layout = Tolerances(self._tolerance, each), self._job.layout
        return Judge(plain.as_step(), allowed, layout.axes, places(layout), self._job.micro_batches)

    def run(self, judge: Judge, patches: Patches, **limits: Any) -> Run:
        run = on_deepspeed(self._job, self._plain, patches, **limits)
        if self._own is None:
            return run
        updated = self._own.run(patches, **limits)
        return _WithUpdates(run.steps, (*run.statuses, *updated.statuses), run.reference, updated)

    def measure(self, judge: Judge, run: Run) -> Measures:
        measures = judge.measure(run.steps)
        are_right = all(found.ok for key, found in measures.items() if key != NORM)
        measures = {**measures, NORM: self._norm(run, are_right)}
        if self._own and isinstance(run, _WithUpdates):
            measures |= self._own.measure(run.updated, _tolerance(self._own.job, self._device))
        return measures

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
        run = runs.get("patched")
        error = isinstance(run, _WithUpdates) and run.updated.why_not_resumed
        failed = (
            [UnjudgedSetting(f"a resume, which fails with {error:.200}", _RESUME)] if error else []
        )
        unjudged = (*self.about.unjudged, *failed)
        return dataclasses.replace(self.about, shares=each, unjudged=unjudged)


def _tolerance(job: EngineJob, device: str) -> float:
    config: Mapping[str, Any] = job.config
    autocast = config.get("torch_autocast") or {}
    named = (job.dtype, config.get("communication_data_type"))
    words = " ".join(map(str, (*named, autocast.get("enabled") and autocast.get("dtype", "bf16"))))
    dtype = torch.bfloat16 if "bf" in words else torch.half if "16" in words else torch.float
    least = max(_OF_A_REAL_MODEL, accelerator.tolerance(device)) if job.architecture else TOLERANCE
    return max(least, _ROUNDINGS * torch.finfo(dtype).eps / (1 if job.architecture else 4))
