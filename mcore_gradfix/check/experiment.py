"""A job on one rank, then on the layout: unpatched, patched, and without each patch that acted."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from .. import PatchStatus
from ..compare.diagnosis import LOSS, NORM, Judge
from ..compare.rounding import BLIND
from ..compare.rows import Fix, Measures, Row, fold, folded
from ..compare.step import Step
from ..harness.attribution import leaving_out_each, with_overlaps
from ..harness.layout import Layout
from ..harness.runs import Patches, run_patched, run_step
from ..patches import discover
from ..patching import Harm
from ..patching.introspection import installed_version
from .limits import bounded
from .options import BaseOptions
from .report import Crash, Report
from .runs import RunCrashed, explaining
from .unjudged import IN_FP32, Unjudged

Progress = Callable[[str], None]

_PACKAGES = ("mcore-gradfix", "megatron-core", "mcore-bridge", "transformer-engine", "peft")
_PACKAGES_BENEATH = ("transformers", "torch")
_LAZY_LIBRARIES = ("transformers", "torch", "torchvision", "swift", "datasets", "pyarrow", "pandas")
_ONLY_ON_A_DEVICE = "GPU kernels, fused ones included, and NCCL"
_AGAINST = "against_transformers"
BUCKET_SIZE = 4096
"""So that a tiny model has several buckets to overlap."""
LOSS_BY_RANK = (
    "without calculate_per_token_loss, each CP rank divides the loss by its own tokens, so uneven "
    "masks change the gradients; turn it on"
)


class Subject(Protocol):
    """The job that is checked."""

    micro_batches: int
    """Of all the DP ranks together."""
    warnings: Sequence[str]
    """They are read after a step on one rank."""

    def step(self, layout: Layout, weights: Mapping[str, Tensor] | None) -> Step: ...


class Experiment:
    def __init__(
        self, job: Subject, layout: Layout, options: BaseOptions, progress: Progress
    ) -> None:
        self._job, self._layout, self._options, self._progress = job, layout, options, progress
        self._statuses: list[PatchStatus] = []
        self._crashes: dict[str, RunCrashed] = {}
        progress("one rank")
        with explaining("the run on one rank", 1, options) as limits:
            # Patched, because some faults are there on one rank too.
            calibrate = functools.partial(_on_one_rank, job, layout)
            (found,) = run_patched(bounded(calibrate), 1, options.patches, **limits)
        self._judge, self._warnings, modules = found
        _import_for_later_ranks(modules)

    def report(self, model: str, **description: Any) -> Report:
        judged = "unpatched" if self._options.unpatched else "patched"
        other = "patched" if self._options.unpatched else "unpatched"
        unpatched = self._attempt("unpatched", None)
        patched = self._attempt("patched", self._options.patches, self._statuses)
        if judged in self._crashes:
            # If the unpatched run crashed too, the patches are not to blame.
            raise self._crashes.get("unpatched", self._crashes[judged])
        without = {} if patched is None else self._without_each_patch(unpatched)
        finished = {patch: run for patch, run in without.items() if run is not None}
        if unpatched and patched:
            finished = with_overlaps(unpatched, patched, finished, self._alone)
        rows = fold(unpatched, patched, finished)
        needed = tuple(patch for patch, run in without.items() if run is None)
        crash = self._crashes.get(other)
        trainer = ("ms-swift",) if "real_layout" in description else ()
        packages = (*_PACKAGES, *trainer, *_PACKAGES_BENEATH)
        versions = {name: installed_version(name) for name in packages}
        emulated = [_ONLY_ON_A_DEVICE]
        if (device := self._options.device) != "cpu":
            emulated, description["settings"] = [], {**description["settings"], "device": device}
        left_out = (*emulated, "FP8 and FP4", *description.pop("left_out", ()), *self._unseen())
        of_patches = (f"{each.name}: {text}" for each in self._statuses for text in each.warnings)
        unjudged = (*description.pop("unjudged", ()), *self._blurred())
        ignored = self._ignored_settings((*rows.values(), *description.get(_AGAINST, ())))
        return Report(
            model=model,
            layout=self._layout,
            versions={name: version for name, version in versions.items() if version},
            judged=judged,
            loss=rows.pop(LOSS),
            grad_norm=rows.pop(NORM),
            gradients=tuple(rows.values()),
            crash=Crash(other, str(crash), needed) if crash else None,
            left_out=left_out,
            unjudged=unjudged,
            ignored_settings=ignored,
            warnings=(*self._warnings, *_unique(of_patches)),
            **description,
        )

    def _attempt(
        self, name: str, patches: Patches, seen: list[PatchStatus] | None = None
    ) -> Measures | None:
        """`None` if the run crashes."""
        layout, reference = self._layout, self._judge.reference
        step = functools.partial(self._job.step, layout, reference.weights)
        self._progress(f"{layout}, {name}")
        title = f"the {name} run at {layout}"
        try:
            with explaining(title, layout.world_size, self._options) as limits:
                run = run_step(bounded(step), layout.world_size, reference, patches, **limits)
        except RunCrashed as crash:
            self._crashes[name] = crash
            return None
        if seen is not None:
            seen += [each for statuses in run.statuses for each in statuses.values()]
        return self._judge.measure(run.steps)

    def _without_each_patch(self, unpatched: Measures | None) -> dict[str, Measures | None]:
        if unpatched is not None and all(found.ok for found in unpatched.values()):
            return {}
        others = leaving_out_each(self._statuses, self._options.patches)
        return {name: self._attempt(f"without {name}", rest) for name, rest in others.items()}

    def _alone(self, patch: str) -> Measures | None:
        return self._attempt(f"only {patch}", {"only": patch})

    def _ignored_settings(self, rows: Iterable[Row]) -> tuple[Fix, ...]:
        """A check draws its own weights and turns dropout off, so only the patch can tell."""
        shown = {fix.patch for row in rows for fix in row.fixes}
        of_settings = (p for p in discover() if Harm.ANOTHER_START in p.harms)
        names = {patch.name for patch in of_settings if not patch.acts_on_sound_jobs} - shown
        found = (Fix(s.name, note) for s in self._statuses if s.name in names for note in s.acts)
        return tuple(dict.fromkeys(found))

    def _blurred(self) -> list[Unjudged]:
        """In fp32, a gradient that is mostly rounding is one that should be zero."""
        if not getattr(self._options, "bf16", False):
            return []
        grads, allowed = self._judge.reference.grads, self._judge.tolerances.grads
        rows = _unique(folded(n) for n, grad in grads.items() if grad.any() and allowed[n] >= BLIND)
        return [Unjudged(f"{', '.join(rows)}, which bf16 blurs", IN_FP32)] * bool(rows)

    def _unseen(self) -> list[str]:
        """Gradients that match without that saying anything about their scale."""
        grads, allowed = self._judge.reference.grads, self._judge.tolerances.grads
        seen = {folded(n) for n, grad in grads.items() if grad.any() and allowed[n] < BLIND}
        unseen = ", ".join(_unique(row for row in map(folded, grads) if row not in seen))
        what = "the scale of gradients that are zero or mostly rounding"
        return [f"{what}: {unseen}"] if unseen else []


def _on_one_rank(job: Subject, layout: Layout) -> tuple[Judge, Sequence[str], list[str]]:
    from ..harness.jobs import calibrated_judge  # it imports Megatron, which DeepSpeed lacks

    return calibrated_judge(job.step, layout, job.micro_batches), job.warnings, [*sys.modules]


def _import_for_later_ranks(modules: Iterable[str]) -> None:
    """Once here, what the libraries import only when it is used, and so again in every run."""
    for name in modules:
        if name.partition(".")[0] in _LAZY_LIBRARIES and name not in sys.modules:
            with contextlib.suppress(Exception):  # a rank will then say why
                importlib.import_module(name)


def _unique(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
