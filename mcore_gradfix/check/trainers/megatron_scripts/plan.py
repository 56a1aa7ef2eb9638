"""Plan the check of a Megatron script. Its reference is one rank that accumulates nothing."""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .... import status
from ....compare.diagnosis import NORM, Judge
from ....compare.rows import Measure, Measures
from ....cpu import RankError, cuda_requests, megatron_training
from ....harness.calibration import judge_from
from ....harness.limits import bounded
from ....harness.runs import Patches, Run, run_patched
from ...errors import CheckError
from ...experiment import Plan, Progress
from ...inputs.launchers import Launch
from ...options import ScriptOptions
from ...results import Description, Wording
from ...runs import import_for_later_ranks
from ...scripts.launching import resolved
from ...scripts.running import join_as_launched, remove_dropout, run_until_finished
from ...updates.runs import InLegs
from ...updates.trajectory import Leg
from ..megatron import in_a_few_words, unjudged
from .job import Assignment, Findings
from .shrinking import allow_overlap_in_fp32


@contextlib.contextmanager
def plan(
    launch: Launch, hooks: str, options: ScriptOptions, folder: Path, _: Progress
) -> Iterator[Plan]:
    """`hooks` is the module that knows the trainer."""
    yield _MegatronScript(resolved(launch, options), hooks, options, folder)


def _run_script(
    launch: Launch, hooks: str, task: Assignment, run: Path, cache: Path
) -> tuple[Any, ...]:
    survey, trainer = Findings(), importlib.import_module(hooks)
    join_as_launched(launch.variables)
    megatron_training.install()
    if task.device == "cpu":
        cuda_requests.install()
    remove_dropout()
    allow_overlap_in_fp32()
    trainer.install(task, survey)
    launch = dataclasses.replace(launch, arguments=trainer.accepted(launch.arguments, task))
    try:
        return run_until_finished(launch, run, cache), status(), survey, [*sys.modules]
    except KeyError as error:
        if not survey.made_up:
            raise
        raise _NeedsItsData(
            f"the script's own dataset failed ({survey.made_up}), and made-up samples have no "
            f"{error}. Check it where its data is"
        ) from error


class _NeedsItsData(CheckError):
    pass


class _MegatronScript(Plan):
    def __init__(self, launch: Launch, hooks: str, options: ScriptOptions, folder: Path) -> None:
        self._launch, self._hooks, self._folder = launch, importlib.import_module(hooks), folder
        self._task = Assignment(launch.ranks, options.bf16, options.device)
        self._survey, self.packages = Findings(), self._hooks.PACKAGES

    def _take(self, ranks: int, patches: Patches, **limits: Any) -> list[tuple[Any, ...]]:
        """For each rank: its steps, its patches' status, its survey, and what it imported."""
        (cache := self._folder / "cache").mkdir(exist_ok=True)
        run = Path(tempfile.mkdtemp(dir=self._folder))
        work = functools.partial(
            _run_script, self._launch, self._hooks.__name__, self._task, run, cache
        )
        return run_patched(bounded(work), ranks, patches, **limits)

    def updates(self) -> InLegs:
        launch, hooks, task = self._launch, self._hooks.__name__, self._task
        cache = self._folder / "cache"

        def on_a_rank(leg: Leg, run: Path) -> Any:
            return _run_script(launch, hooks, dataclasses.replace(task, leg=leg), run, cache)[0]

        return InLegs(on_a_rank, self._survey.layout.world_size, self._folder)

    def reference(self, patches: Patches, **limits: Any) -> Judge:
        try:
            (((step, after_nudge), _, survey, modules),) = self._take(1, patches, **limits)
        except RankError as error:
            if self._task.keeps_the_tokenizer or not isinstance(error.exception, _NeedsItsData):
                raise
            self._task = dataclasses.replace(self._task, keeps_the_tokenizer=True)
            return self.reference(patches, **limits)
        import_for_later_ranks(modules)
        self._survey, self.about = survey, self._description(survey)
        self._task = dataclasses.replace(
            self._task, weights=step.weights, micro_batches=survey.micro_batches, loss=step.loss
        )
        return judge_from(step, after_nudge, survey.layout, len(survey.micro_batches))

    def run(self, judge: Judge, patches: Patches, **limits: Any) -> Run:
        ranks = self._take(self._survey.layout.world_size, patches, **limits)
        return Run([each[0][0] for each in ranks], [each[1] for each in ranks], judge.reference)

    def measure(self, judge: Judge, run: Run) -> Measures:
        measures = judge.measure(run.steps)
        if not self._survey.clips:  # then it computes no norm
            measures[NORM] = Measure(1.0, 0.0, measures[NORM].tolerance, NORM, 0, 0, True, None)
        return measures

    def _description(self, survey: Findings) -> Description:
        task, real = self._task, survey.real_layout
        how = in_a_few_words(survey.has_adapters, survey.is_packed, task.bf16)
        left_out = {
            "gradients in bf16 and fp16": not task.bf16,
            "the gradient norm, since the job does not clip": not survey.clips,
            f"the job's dataset, which raised {survey.made_up.partition(':')[0]}": survey.made_up,
        }
        settings: Mapping[str, Any] = {
            "trainer": self._hooks.TITLE,
            "sharding": survey.sharding,
            "micro_batches": survey.accumulation,
            "bf16": task.bf16,
        }
        return Description(
            model=os.path.basename(self._launch.arguments[0]),
            model_type=survey.model_class,
            layout=survey.layout,
            real_layout=real,
            settings=settings,
            wording=Wording(
                ", ".join(filter(None, (survey.sharding, how))),
                f"{self._hooks.TITLE} at {real}, on {real.world_size} ranks",
                before_a_change="",
                config="the command",
            ),
            shrunk=tuple(survey.shrunk),
            changed=tuple(survey.changed),
            left_out=("dropout", *filter(left_out.get, left_out)),
            unjudged=(*survey.unjudged, *unjudged.of_the_machine(survey.has_adapters, task.device)),
            warnings=tuple(survey.warnings),
            own_layers=survey.own_layers,
        )
