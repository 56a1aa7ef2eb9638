"""A job on one rank, then on the layout: unpatched, patched, and without each patch that acted."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import PatchStatus, status
from ..compare.diagnosis import LOSS, NORM, Judge
from ..compare.rounding import BLIND, Tolerances, nudged, tolerances
from ..compare.rows import Measures, fold, folded
from ..compare.step import Step
from ..harness.layout import Layout
from ..harness.trainer import Job, Trainer
from ..patching.introspection import installed_version
from .declaration import given_for
from .errors import CheckError
from .options import RunOptions
from .report import Crash, Report
from .runs import RunCrashed, leaving_out, patches_that_acted, run

Progress = Callable[[str], None]

_PACKAGES = ("mcore-gradfix", "megatron-core", "mcore-bridge", "transformer-engine", "peft")
_PACKAGES_BENEATH = ("transformers", "torch")
_NEVER_COMPARED = ("GPU kernels, fused ones included, and NCCL", "FP8 and FP4")
_LOSS_BY_RANK = (
    "without calculate_per_token_loss, each CP rank divides the loss by its own tokens, so uneven "
    "masks change the gradients; turn it on"
)


class Experiment:
    def __init__(self, job: Job, layout: Layout, options: RunOptions, progress: Progress) -> None:
        job = dataclasses.replace(job, **given_for("job", options), ddp=given_for("ddp", options))
        self._job = job
        self._layout, self._options, self._progress = layout, options, progress
        self._statuses: list[PatchStatus] = []
        progress("one rank")
        # Patched, because some faults are there on one rank too.
        ((reference, allowed, is_per_token),) = run(
            "the run on one rank", self._on_one_rank, 1, options.patches, options
        )
        self._warnings = () if is_per_token or layout.cp == 1 else (_LOSS_BY_RANK,)
        self._judge = Judge(reference, allowed, layout, job.micro_batches // layout.dp)

    def _on_one_rank(self) -> tuple[Step, Tolerances, bool]:
        trainer = Trainer(self._job, Layout(), weights=None)
        reference, is_per_token = trainer.step(), trainer.model.config.calculate_per_token_loss
        if not math.isfinite(reference.loss + reference.grad_norm):
            raise CheckError("the loss or a gradient is not finite on one rank")
        if not any(grad.any() for grad in reference.grads.values()):
            raise CheckError("no parameter has a gradient on one rank")
        again = Trainer(self._job, Layout(), nudged(reference.weights, self._layout)).step()
        return reference, tolerances(reference, again), is_per_token

    def report(self, model: str, **description: Any) -> Report:
        judged = "unpatched" if self._options.unpatched else "patched"
        runs = {
            "unpatched": self._attempt("unpatched", None),
            "patched": self._attempt("patched", self._options.patches, self._statuses),
        }
        if isinstance(failure := runs[judged], RunCrashed):
            if isinstance(runs["unpatched"], RunCrashed):
                raise runs["unpatched"]  # so the patches are not to blame
            raise failure
        unpatched, patched = (None if isinstance(r, RunCrashed) else r for r in runs.values())
        without = {} if patched is None else self._without_each_patch(runs["unpatched"])
        finished = {patch: r for patch, r in without.items() if not isinstance(r, RunCrashed)}
        if unpatched and patched:
            finished = self._with_overlaps(unpatched, patched, finished)
        rows = fold(unpatched, patched, finished)
        needed = tuple(patch for patch, r in without.items() if isinstance(r, RunCrashed))
        crashes = (Crash(n, str(r), needed) for n, r in runs.items() if isinstance(r, RunCrashed))
        versions = {name: installed_version(name) for name in (*_PACKAGES, *_PACKAGES_BENEATH)}
        left_out = (*_NEVER_COMPARED, *description.pop("left_out", ()), *self._unseen())
        of_patches = (f"{each.name}: {text}" for each in self._statuses for text in each.warnings)
        return Report(
            model=model,
            layout=self._layout,
            versions={name: version for name, version in versions.items() if version},
            judged=judged,
            loss=rows.pop(LOSS),
            grad_norm=rows.pop(NORM),
            gradients=tuple(rows.values()),
            crash=next(crashes, None),
            left_out=left_out,
            warnings=(*self._warnings, *_unique(of_patches)),
            **description,
        )

    def _attempt(
        self, name: str, patches: Mapping[str, Any] | None, seen: list[PatchStatus] | None = None
    ) -> Measures | RunCrashed:
        def work() -> tuple[Step, list[PatchStatus]]:
            step = Trainer(self._job, self._layout, self._judge.reference.weights).step()
            return dataclasses.replace(step, weights={}), [*status().values()]

        self._progress(f"{self._layout}, {name}")
        title = f"the {name} run at {self._layout}"
        try:
            ranks = run(title, work, self._layout.world_size, patches, self._options)
        except RunCrashed as crash:
            return crash
        if seen is not None:
            seen += [each for _, statuses in ranks for each in statuses]
        return self._judge.measure([step for step, _ in ranks])

    def _without_each_patch(
        self, unpatched: Measures | RunCrashed
    ) -> dict[str, Measures | RunCrashed]:
        """Leaving one patch out shows its fault alone, where several would blur each other."""
        if not isinstance(unpatched, RunCrashed) and all(m.ok for m in unpatched.values()):
            return {}
        return {
            patch: self._attempt(f"without {patch}", leaving_out(patch, self._options.patches))
            for patch in patches_that_acted(self._statuses)
        }

    def _with_overlaps(
        self, unpatched: Measures, patched: Measures, without: dict[str, Measures]
    ) -> dict[str, Measures]:
        """Where two patches each mend a fault, leaving one out shows nothing: try each alone."""
        unexplained = [
            name
            for name, found in unpatched.items()
            if not found.ok
            and all(name in run and run[name].ok for run in (patched, *without.values()))
        ]
        explained = dict(without)
        for patch in without if unexplained else ():
            alone = self._attempt(f"only {patch}", {"only": patch})
            if not isinstance(alone, RunCrashed):
                mended = {name: unpatched[name] for name in unexplained if alone[name].ok}
                explained[patch] = {**without[patch], **mended}
        return explained

    def _unseen(self) -> list[str]:
        """Gradients that match without that saying anything about their scale."""
        grads, allowed = self._judge.reference.grads, self._judge.tolerances.grads
        seen = {folded(n) for n, grad in grads.items() if grad.any() and allowed[n] < BLIND}
        unseen = _unique(row for row in map(folded, grads) if row not in seen)
        return (
            [f"the scale of gradients that are zero or mostly rounding: {', '.join(unseen)}"]
            if unseen
            else []
        )


def _unique(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
