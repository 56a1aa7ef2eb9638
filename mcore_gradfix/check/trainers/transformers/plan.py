"""Plan the check of a script. Its reference is one process that takes the whole batch at once."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .... import status
from ....compare.diagnosis import LOSS, Judge
from ....compare.difference import Difference
from ....compare.errors import CannotJudge
from ....compare.rows import Measures
from ....compare.step import Step
from ....cpu import RankError
from ....harness.calibration import judge_from
from ....harness.layout import Layout
from ....harness.limits import bounded
from ....harness.runs import Patches, Run, run_patched
from ...disclosure import shown_value
from ...experiment import Plan, Progress
from ...inputs.launchers import Launch
from ...options import ScriptOptions
from ...results import Change, Description, UnjudgedSetting, Wording
from ...runs import import_for_later_ranks
from ...scripts.launching import resolved
from ...updates.runs import InLegs
from ...updates.trajectory import Leg
from .job import Batching, Survey, Task
from .script import run_script

_OF_ONE_KIND = {False: 1e-4, True: 5e-2}
"""In fp32, and in bf16."""
_DEEPSPEED_IN_BF16 = (
    "under DeepSpeed, a script is checked in fp32. For its bf16, check the DeepSpeed config: "
    "mcore-gradfix check --deepspeed CONFIG"
)
_COUPLED = (
    "the weights of the micro-batches' samples: this loss is defined on a micro-batch, so the "
    "reference is a mean over the micro-batches"
)


@contextlib.contextmanager
def plan(launch: Launch, options: ScriptOptions, folder: Path, _: Progress) -> Iterator[Plan]:
    yield _Script(resolved(launch, options), options, folder)


class _Script(Plan):
    packages = ("accelerate", "trl", "peft", "llamafactory", "ms-swift", "deepspeed")

    def __init__(self, launch: Launch, options: ScriptOptions, folder: Path) -> None:
        self._launch, self._folder = launch, folder
        self._task = Task(Batching.WHOLE, Layout(), {}, bf16=options.bf16, device=options.device)
        self._surveys: list[Survey] = []
        self._patched: tuple[Patches, Run] | None = None
        self._is_coupled, self._order, self._modules = False, list[int](), set[str]()

    def _take(self, batching: Batching, patches: Patches, **limits: Any) -> list[Any]:
        """For each rank: its steps, its patches' status, and what it imported."""
        task = dataclasses.replace(self._task, batching=batching)
        if batching is Batching.APART:
            task = dataclasses.replace(task, order=self._order)
        ranks = 1 if task.is_on_one_process else task.layout.world_size
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (cache := self._folder / "cache").mkdir(exist_ok=True)

        launch = self._launch

        def work() -> Any:
            steps, survey = run_script(launch, task, folder, cache)
            return steps, status(), survey, [*sys.modules]

        # A rank may wait for another that prepares the data.
        found = run_patched(bounded(work), ranks, patches, **{**limits, "idle": None})
        self._surveys.append(found[0][2])
        self._order = [*dict.fromkeys(number for each in found for number in each[2].order)]
        import_for_later_ranks(found[0][3])
        self._modules = {name.partition(".")[0] for name in found[0][3]}
        return found

    def reference(self, patches: Patches, **limits: Any) -> Judge:
        whole, after_nudge = self._whole_batch(patches, **limits)
        survey = self._surveys[-1]
        self._task = dataclasses.replace(self._task, layout=survey.layout, weights=whole.weights)
        if self._task.bf16 and survey.sharding.startswith(("ZeRO", "DeepSpeed")):
            raise CannotJudge(_DEEPSPEED_IN_BF16)
        self.about = self._description(survey)
        judge = self._judge(whole, after_nudge)
        with contextlib.suppress(RankError):  # the experiment meets it again, and reports it
            self._patched = patches, (run := self.run(judge, patches, **limits))
            if not self._matches(judge, run):
                others = self._judges_of_a_coupled_loss(whole, patches, **limits)
                matching = [each for each in others if self._matches(each, run)]
                # With a balancing loss, the whole batch is one of the right values.
                others = matching or ([] if self._surveys[-1].is_balanced else others)
                self._is_coupled, judge = bool(others), [*others, judge][0]
                if others and not matching:
                    self._refuse_unless_plainly_wrong(judge, run)
        return judge

    def _matches(self, judge: Judge, run: Run) -> bool:
        return all(each.ok for each in self.measure(judge, run).values())

    def _refuse_unless_plainly_wrong(self, judge: Judge, run: Run) -> None:
        """A coupled loss may rightly share a statistic between the ranks, as KTO's does."""
        apart = Difference.between(_flat(run.steps[0]), _flat(judge.reference))
        do_agree = all(each.replicas_agree for each in self.measure(judge, run).values())
        if self._task.layout.dp > 1 and do_agree and not apart.is_a_multiple:
            raise CannotJudge(
                "this loss couples the samples of a micro-batch, and seems to couple the ranks "
                "too, so one process has no value to hold it to. Check the command on one rank"
            )

    def _whole_batch(self, patches: Patches, **limits: Any) -> Sequence[Step]:
        try:
            ((steps, *_),) = self._take(Batching.WHOLE, patches, **limits)
        except RankError as error:
            signs = ("out of bounds", "out of range", "Class values must be smaller")
            if not self._task.vocabulary or not any(each in str(error.raised) for each in signs):
                raise
            self._task = dataclasses.replace(self._task, vocabulary=None)
            return self._whole_batch(patches, **limits)
        return steps  # type: ignore[no-any-return]

    def _judge(self, reference: Step, after_nudge: Step) -> Judge:
        layout = self._task.layout
        count = self._surveys[0].split(layout.dp)[1] * layout.dp
        return judge_from(reference, after_nudge, layout, count, self._task.dtype)

    def _judges_of_a_coupled_loss(
        self, whole: Step, patches: Patches, **limits: Any
    ) -> list[Judge]:
        """A mean over samples or tokens is some weighted sum of the micro-batches' gradients.

        A loss that is not, such as one with negatives from its batch, has no whole batch.
        Its micro-batches may weigh the same, or as their labels.
        """
        ((steps, *_),) = self._take(Batching.APART, patches, **limits)
        parts, again = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        columns = torch.stack([_flat(each) for each in parts], dim=1)
        nearest = columns @ torch.linalg.lstsq(columns, _flat(whole)[:, None]).solution
        survey, apart = self._surveys[-1], Difference.between(nearest[:, 0], _flat(whole)).error
        if not (apart > _OF_ONE_KIND[self._task.bf16] or survey.is_balanced):
            return []
        # Beside a balancing loss is a mean over tokens, which equal weights would get wrong.
        choices = [[1] * len(parts)] * (not survey.is_balanced) + [survey.targets[: len(parts)]]
        return [
            self._judge(
                dataclasses.replace(_mean(parts, w), weights=whole.weights), _mean(again, w)
            )
            for w in choices
        ]

    def run(self, judge: Judge, patches: Patches, **limits: Any) -> Run:
        if self._patched and self._patched[0] is patches:
            return dataclasses.replace(self._patched[1], reference=judge.reference)
        ranks = self._take(Batching.AS_THE_JOB, patches, **limits)
        return Run([each[0][0] for each in ranks], [each[1] for each in ranks], judge.reference)

    def updates(self) -> InLegs:
        """DeepSpeed builds the optimizer, so its reference is DeepSpeed on one rank."""
        launch, cache = self._launch, self._folder / "cache"
        task = dataclasses.replace(self._task, batching=Batching.AS_THE_JOB, bf16=False)
        has_engine = any("ZeRO" in each.sharding for each in self._surveys)
        batching = Batching.AS_THE_JOB if has_engine else Batching.WHOLE
        alone = dataclasses.replace(task, batching=batching, layout=Layout())

        def on_a_rank(leg: Leg, run: Path) -> Any:
            own = dataclasses.replace(task if leg.reference else alone, leg=leg)
            return run_script(launch, own, run, cache)[0]

        return InLegs(on_a_rank, task.layout.world_size, self._folder)

    def measure(self, judge: Judge, run: Run) -> Measures:
        """The loss is as the trainer weighted it, so a wrong one is no other forward pass."""
        steps = [dataclasses.replace(each, loss=judge.reference.loss) for each in run.steps]
        measures, loss = judge.measure(steps), judge.measure(run.steps)[LOSS]
        is_wrong = not loss.ok and not all(each.ok for each in measures.values())
        why = "differs as the gradients do" if is_wrong else None
        return {**measures, LOSS: dataclasses.replace(loss, diagnosis=why, wrong_tensors=is_wrong)}

    def describe(self, judge: Judge, runs: Mapping[str, Run]) -> Description:
        used = {"ms-swift": "swift"}
        sharded = next((each for each in self._surveys[1:] if "ZeRO" in each.sharding), None)
        self.packages = [  # type: ignore[assignment]
            name
            for name in _Script.packages
            if used.get(name, name) in self._modules and (name != "deepspeed" or sharded)
        ]
        about = self._description(
            dataclasses.replace(self._surveys[0], sharding=(sharded or self._surveys[0]).sharding)
        )
        return dataclasses.replace(
            about, left_out=(*about.left_out, *[_COUPLED] * self._is_coupled)
        )

    def _description(self, survey: Survey) -> Description:
        layout = survey.layout
        size, count = survey.split(layout.dp)
        sizes = {
            "per_device_train_batch_size": (survey.micro_batch, size),
            "gradient_accumulation_steps": (survey.accumulation, count),
        }
        resized = (Change(name, real, tiny) for name, (real, tiny) in sizes.items() if real != tiny)
        spread = survey.sharding or ("DDP" if layout.dp > 1 else "")
        precision = "bf16" if self._task.bf16 else "fp32"
        how = ", ".join(filter(None, (spread, "adapters" * survey.has_adapters, precision)))
        ranks = {None: "as many ranks as there are devices", 1: "one rank"}
        job = f"{survey.trainer} on {ranks.get(survey.ranks, f'{survey.ranks} ranks')}"
        left_out = dict.fromkeys(each for found in self._surveys for each in found.left_out)
        left_out |= {"several GPUs in one process": None} if survey.ranks == 1 else {}
        left_out["any training after the script's first"] = None
        unjudged = dict.fromkeys(each for found in self._surveys for each in found.unjudged)
        replicas = survey.ranks // survey.tp if survey.ranks else layout.dp
        return Description(
            model=shown_value("model", survey.model),
            model_type=survey.model_type,
            layout=layout,
            real_layout=Layout(survey.tp, dp=max(replicas, 1), ep=survey.ep),
            settings={
                "trainer": survey.trainer,
                "sharding": spread,
                "micro_batches": count,
                "bf16": self._task.bf16,
            },
            wording=Wording(how, f"{job}, against one process with the whole batch"),
            shrunk=tuple(survey.shrunk),
            changed=(*resized, *survey.changed.values()),
            left_out=(
                *["half precision"] * (not self._task.bf16),
                "an optimizer's state in 8 bits or fewer",
                *left_out,
            ),
            unjudged=tuple(map(UnjudgedSetting, unjudged)),
        )


def _flat(step: Step) -> torch.Tensor:
    return torch.cat([step.grads[name].flatten().double() for name in sorted(step.grads)])


def _mean(steps: Sequence[Step], weights: Sequence[int]) -> Step:
    shares = [(step, weight / sum(weights)) for step, weight in zip(steps, weights, strict=True)]
    grads = {
        name: torch.stack([share * step.grads[name] for step, share in shares]).sum(0)
        for name in steps[0].grads
    }
    found = Step(0, sum(share * step.loss for step, share in shares), 0.0, grads)
    return dataclasses.replace(found, grad_norm=float(_flat(found).norm()))
