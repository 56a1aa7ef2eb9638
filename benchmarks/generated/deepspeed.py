"""A DeepSpeed job of the linear model, drawn from a seed."""

import dataclasses
import functools
import random
from dataclasses import dataclass

from mcore_gradfix import guard_report
from mcore_gradfix.compare.difference import Difference
from mcore_gradfix.harness.deepspeed.job import EngineJob, Place
from mcore_gradfix.harness.deepspeed.linear_model import OPTIONAL
from mcore_gradfix.harness.deepspeed.reference import Reference, norm_of, plain_torch
from mcore_gradfix.harness.deepspeed.steps import train
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import Patches, run_patched
from mcore_gradfix.rigs.accumulation import can_go_together, job_of

from .verdict import IDLE_SECONDS, Finished

_ENDS_EARLY = ("trainer", "boundaries", "several")
_AXES = (
    ("zero0", "zero1", "zero2", "zero3"),
    ("loop", "loop", "accelerate", "trainer", *_ENDS_EARLY),
    ("", "bf16", "bf16", "fp16", "bf16 fp32sum"),
    *(("", "", word) for word in ("logits", "offload", "overlap", "scattered")),
    *(("", "", "", word) for word in ("moe", "round_robin")),
)
_CHOOSERS = {
    "step": ("step",),
    "micro-batch": ("step", "micro_batch"),
    "rank and step": ("step", "replica"),
    "rank and micro-batch": ("step", "micro_batch", "replica"),
}


@dataclass(frozen=True)
class DeepSpeedJob:
    seed: int
    words: str
    """As `job_of` takes them."""
    replicas: int
    sits_out_by: str
    """A key of `_CHOOSERS`."""
    last_window: int | None

    def __str__(self) -> str:
        short = f", last window of {self.last_window}" if self.last_window else ""
        return f"{self.words}, DP={self.replicas}, weights sit out by {self.sits_out_by}{short}"

    def run(self, patches: Patches) -> Finished:
        job, reference = self._job, self._reference
        ranks = run_patched(
            lambda: (train(job, reference).applied, guard_report()),
            self.replicas,
            patches,
            idle=IDLE_SECONDS,
        )
        off = {}
        for step in range(len(reference.parts)):
            grads = reference.gradients(step)
            kept = min(1, reference.threshold / (norm_of(grads.values()) or 1))
            for name, update in (each for applied, _ in ranks for each in applied[step].items()):
                if (found := Difference.between(update, kept * grads[name])).is_off:
                    off[f"{name} in step {step + 1}"] = found.error
        return Finished(off, ranks[0][1])

    @functools.cached_property
    def _job(self) -> EngineJob:
        layout = Layout(dp=self.replicas, ep=2 if "moe" in self.words else 1)
        job = job_of(self.words, layout)
        return dataclasses.replace(job, last_window=self.last_window, takes_part=self._takes_part)

    @functools.cached_property
    def _reference(self) -> Reference:
        return plain_torch(self._job)

    def _takes_part(self, name: str, place: Place) -> bool:
        if name == "target":
            return random.Random(f"{self.seed} {place}").random() < 0.8
        deciding = [getattr(place, field) for field in _CHOOSERS[self.sits_out_by]]
        dice = random.Random(f"{self.seed} {deciding}")
        # Ranks that use equally many do not hang, and so can be silently wrong.
        count = 2 if self.seed % 2 else dice.randint(0, len(OPTIONAL))
        return name in dice.sample(OPTIONAL, count)


def job_from(seed: int) -> DeepSpeedJob:
    dice = random.Random(seed)
    words = ["trainer", "moe"]  # Trainer makes no group for the experts, which DeepSpeed needs
    while {"trainer", "moe"} <= {*words} or not can_go_together({*words}):
        words = " ".join(map(dice.choice, _AXES)).split()
    last_window = dice.choice((None, 1, 2)) if {*words} & {*_ENDS_EARLY} else None
    (sits_out_by,) = dice.choices([*_CHOOSERS], (2, 3, 1, 1))
    replicas = dice.choice((2, 2, 2, 4))
    return DeepSpeedJob(seed, " ".join(words), replicas, sits_out_by, last_window)
