"""A job of DeepSpeed's own Adam or Muon, drawn from a seed."""

import random
from dataclasses import dataclass

import torch

from mcore_gradfix.harness.runs import Patches
from mcore_gradfix.patching.introspection import installed_version, module_exists
from mcore_gradfix.patching.releases import is_older
from mcore_gradfix.rigs import engine_updates
from mcore_gradfix.rigs.accumulation import can_go_together

from .verdict import Finished

_AXES = (
    ("zero0", "zero1", "zero2", "zero3", "zero3 partitioned", "zero3 partitioned hpz"),
    ("", "bf16", "bf16 fp32sum", "fp16", "fp16 growing"),
    ("loop", "loop", "prescaled", "boundaries"),
    *(("", word) for word in ("clips", "resumes", "resumes", "offload")),
    *(("", "", word) for word in ("overlap", "single", "round_robin")),
)


@dataclass(frozen=True)
class OptimizerJob:
    words: str

    def __str__(self) -> str:
        return self.words

    def run(self, patches: Patches) -> Finished:
        wrong = engine_updates.run(None, patches, self.words).wrong
        job, rule = engine_updates.job_of(self.words)
        # DeepSpeed keeps Muon's update in the gradient's own dtype.
        rounding = torch.finfo(getattr(torch, job.dtype)).eps * rule.is_muon
        return Finished({name: d.error for name, d in wrong.items() if not d.error <= rounding})


def job_from(seed: int) -> OptimizerJob:
    dice = random.Random(seed)
    while not can_go_together(words := {*" ".join(map(dice.choice, _AXES)).split()}):
        pass
    has_muon = not is_older(
        str(installed_version("deepspeed")), "0.18.9" if "zero3" in words else "0.17.6"
    )
    words.add(dice.choice(("", "groups", "muon", "muon")[: 4 if has_muon else 2]))
    if "hpz" in words and module_exists("deepspeed.runtime.zero.mics") and dice.random() < 0.5:
        words = words - {"hpz", "offload"} | {"mics"}
    return OptimizerJob(" ".join(sorted(words - {""})))
