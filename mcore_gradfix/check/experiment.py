"""The reference, then the layout: unpatched, patched, and without each patch that acted."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .. import PatchStatus
from ..compare.diagnosis import LOSS, NORM, Judge
from ..compare.rounding import BLIND
from ..compare.rows import Fix, Measures, Row, fold, folded
from ..harness.attribution import leaving_out_each, with_overlaps
from ..harness.runs import Patches, Run
from ..patches import discover
from ..patching import Harm
from ..patching.introspection import installed_version
from .options import BaseOptions
from .report import Report
from .results import IN_FP32, CrashedRun, Description, UnjudgedSetting
from .runs import RunCrashed, explaining
from .updates.experiment import Judged, judge_updates
from .updates.runs import UpdateRuns

Progress = Callable[[str], None]

_NO_UPDATES = Judged(left_out=("the optimizer's update, and a resume",))
_ONLY_ON_A_DEVICE = "GPU kernels, fused ones included, and NCCL"


class Plan(abc.ABC):
    """A shrunk job, ready to run. `limits` are for `run_patched`."""

    about: Description
    packages: Sequence[str]
    """Whose versions the report gives."""

    @abc.abstractmethod
    def reference(self, patches: Patches, **limits: Any) -> Judge:
        """Take the plainest run that there is."""

    @abc.abstractmethod
    def run(self, judge: Judge, patches: Patches, **limits: Any) -> Run:
        """On the layout."""

    def describe(self, judge: Judge, runs: Mapping[str, Run]) -> Description:
        """With what the runs showed. They are "unpatched" and "patched", unless one crashed."""
        return self.about

    def measure(self, judge: Judge, run: Run) -> Measures:
        return judge.measure(run.steps)

    def updates(self) -> UpdateRuns | None:
        """If the job has an optimizer of its own. It is asked after the other runs."""
        return None


class Experiment:
    def __init__(self, plan: Plan, options: BaseOptions, progress: Progress) -> None:
        self._plan, self._options, self._progress = plan, options, progress
        self._runs: dict[str, Run] = {}
        self._crashes: dict[str, RunCrashed] = {}
        progress("one rank")
        with explaining("the run on one rank", 1, options) as limits:
            # Patched, because some faults are there on one rank too.
            self._judge = plan.reference(options.patches, **limits)

    def report(self) -> Report:
        judged = "unpatched" if self._options.unpatched else "patched"
        other = "patched" if self._options.unpatched else "unpatched"
        unpatched = self._attempt("unpatched", None)
        patched = self._attempt("patched", self._options.patches)
        if judged in self._crashes:
            # If the unpatched run crashed too, the patches are not to blame.
            raise self._crashes.get("unpatched", self._crashes[judged])
        job = self._plan.describe(self._judge, self._runs)
        without = {} if patched is None else self._without_each_patch(unpatched)
        finished = {patch: run for patch, run in without.items() if run is not None}
        if unpatched and patched:
            finished = with_overlaps(unpatched, patched, finished, self._alone)
        rows = fold(unpatched, patched, finished)
        needed = tuple(patch for patch, run in without.items() if run is None)
        crash = self._crashes.get(other)
        runs = None if self._options.gradients_only else self._plan.updates()
        updates = judge_updates(runs, self._options, self._progress) if runs else _NO_UPDATES
        job = dataclasses.replace(
            job, left_out=job.left_out + updates.left_out, unjudged=job.unjudged + updates.unjudged
        )
        packages = ("mcore-gradfix", *self._plan.packages, "transformers", "torch")
        return Report(
            **vars(self._with_what_holds_for_all(job)),
            versions={name: version for name in packages if (version := installed_version(name))},
            judged=judged,
            ignored_settings=self._ignored_settings((*rows.values(), *job.against_transformers)),
            loss=rows.pop(LOSS),
            grad_norm=rows.pop(NORM),
            updates=updates.rows,
            gradients=tuple(rows.values()),
            crash=CrashedRun(other, str(crash), needed) if crash else None,
        )

    def _with_what_holds_for_all(self, job: Description) -> Description:
        emulated, settings = [_ONLY_ON_A_DEVICE], {**job.settings, "patches": self._options.patches}
        if self._options.device != "cpu":
            emulated, settings["device"] = [], self._options.device
        of_patches = (f"{each.name}: {text}" for each in self._statuses for text in each.warnings)
        left_out = (*emulated, "FP8 and FP4", *job.left_out, *self._unseen())
        warnings = (*job.warnings, *_unique(of_patches))
        unjudged = (*job.unjudged, *(self._blurred() if job.settings.get("bf16") else ()))
        return dataclasses.replace(
            job, settings=settings, left_out=left_out, warnings=warnings, unjudged=unjudged
        )

    def _blurred(self) -> Iterator[UnjudgedSetting]:
        """Gradients that are mostly rounding. In fp32, such a one should be zero."""
        grads, allowed = self._judge.reference.grads, self._judge.tolerances.grads
        blurred = (folded(n) for n, grad in grads.items() if grad.any() and allowed[n] >= BLIND)
        if rows := ", ".join(_unique(blurred)):
            yield UnjudgedSetting(f"{rows}, which bf16 blurs", IN_FP32)

    @property
    def _statuses(self) -> list[PatchStatus]:
        ranks = self._runs["patched"].statuses if "patched" in self._runs else ()
        return [each for statuses in ranks for each in statuses.values()]

    def _attempt(self, name: str, patches: Patches) -> Measures | None:
        """`None` if the run crashes."""
        layout = self._plan.about.layout
        self._progress(f"{layout}, {name}")
        title = f"the {name} run at {layout}"
        try:
            with explaining(title, layout.world_size, self._options) as limits:
                run = self._runs[name] = self._plan.run(self._judge, patches, **limits)
        except RunCrashed as crash:
            self._crashes[name] = crash
            return None
        return self._plan.measure(self._judge, run)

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

    def _unseen(self) -> list[str]:
        """Gradients that match without that saying anything about their scale."""
        grads, allowed = self._judge.reference.grads, self._judge.tolerances.grads
        seen = {folded(n) for n, grad in grads.items() if grad.any() and allowed[n] < BLIND}
        unseen = ", ".join(_unique(row for row in map(folded, grads) if row not in seen))
        what = "the scale of gradients that are zero or mostly rounding"
        return [f"{what}: {unseen}"] if unseen else []


def _unique(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
