"""Judge what the config's own optimizer does to the weights, also after a resume.

Adam hides a factor on the gradient, so this run stands beside the one under SGD.
"""

import dataclasses
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .... import status
from ....compare.difference import Difference
from ....compare.rows import Measure, Measures
from ....compare.shards import shard_of
from ....harness.deepspeed.job import TINY_QWEN3, EngineJob
from ....harness.deepspeed.reference import Tensors
from ....harness.deepspeed.updates import Rule, WeightChanges, in_plain_torch, on_this_rank
from ....harness.layout import Layout
from ....harness.limits import bounded
from ....harness.runs import Patches, run_patched
from ...results import AFTER_A_RESUME, UPDATE_BY
from .config import TinyConfig

_BUILD_THEIR_OWN_ENGINE = ("trainer", "accelerate", "pipeline")
_PRECISIONS = ("fp16", "bf16", "torch_autocast", "data_types", "communication_data_type")


class Updated(NamedTuple):
    ranks: Sequence[WeightChanges]
    statuses: Sequence[Any]

    @property
    def why_not_resumed(self) -> str | None:
        return next((each.resumed for each in self.ranks if isinstance(each.resumed, str)), None)


def rule_of(config: TinyConfig) -> Rule | None:
    """A config that names no optimizer gets AdamW, as from `Trainer`."""
    kind = str(config.get("optimizer.type") or "adamw").lower()
    if kind not in ("adam", "adamw", "muon"):
        return None
    given = {
        name: value
        for name in ("momentum", "betas", "eps", "weight_decay")
        if (value := config.get(f"optimizer.params.{name}")) is not None
    }
    decouples = kind == "adamw" or config.get("optimizer.params.adam_w_mode") is not False
    return Rule(kind == "muon", decouples_decay=decouples, **given)


class OwnOptimizer:
    def __init__(self, job: EngineJob, rule: Rule) -> None:
        """Only Muon cares for accumulation, which the run under SGD drives as the job does."""
        self._rule, self.job = rule, EngineJob(config=job.config, micro_batches=1, clips=job.clips)
        if rule.is_muon:
            driver = "prescaled" if job.driver in _BUILD_THEIR_OWN_ENGINE else job.driver
            self.job = dataclasses.replace(self.job, micro_batches=job.micro_batches, driver=driver)
        if job.layout.tp > 1:
            # Both rules blow up the rounding in a real model's smallest gradients.
            self._rule = dataclasses.replace(rule, eps=max(rule.eps, 0.25))
            in_fp32 = {key: each for key, each in job.config.items() if key not in _PRECISIONS}
            self.job = dataclasses.replace(
                self.job, config=in_fp32, layout=Layout(tp=2), architecture=TINY_QWEN3
            )

    def take_reference(self, **limits: Any) -> None:
        work = bounded(lambda: in_plain_torch(self.job, self._rule))
        (self._expected,) = run_patched(work, 1, None, **limits)

    def run(self, patches: Patches, **limits: Any) -> Updated:
        with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
            work = bounded(lambda: (on_this_rank(self.job, self._rule, Path(folder)), status()))
            found = run_patched(work, self.job.layout.world_size, patches, **limits)
        return Updated(*zip(*found, strict=True))

    def measure(self, updated: Updated, tolerance: float) -> Measures:
        by_rule: dict[str, list[_Pair]] = {}
        for rank, (changes, resumed) in enumerate(updated.ranks):
            for step, each in enumerate(zip(changes, self._expected, strict=True), start=1):
                for pair in _pairs(*each, rank, f"step {step}"):
                    rule = "Muon" if self._rule.gives_to_muon(pair.name, pair.found) else "Adam"
                    by_rule.setdefault(f"{UPDATE_BY} {rule}", []).append(pair)
            if isinstance(resumed, dict):
                pairs = _pairs(resumed, changes[-1], rank, "the resumed step")
                by_rule.setdefault(AFTER_A_RESUME, []).extend(pairs)
        return {row: _worst(pairs, tolerance) for row, pairs in by_rule.items()}


class _Pair(NamedTuple):
    name: str
    when: str
    rank: int
    found: torch.Tensor
    expected: torch.Tensor


def _pairs(found: Tensors, expected: Tensors, rank: int, when: str) -> Iterator[_Pair]:
    for name, each in found.items():
        yield _Pair(name, when, rank, each, shard_of(expected[name], name, each.shape, rank))


def _worst(pairs: Iterable[_Pair], tolerance: float) -> Measure:
    measured = ((Difference.between(pair.found, pair.expected), pair) for pair in pairs)
    worst, pair = max(measured, key=lambda each: (math.isnan(each[0].error), each[0].error))
    why = None
    if not worst.error <= tolerance:
        is_a_multiple = abs(worst.error - abs(worst.ratio - 1)) <= tolerance  # in 16 bits too
        why = "a step of another size" if is_a_multiple else "a step in another direction"
    where = f"{pair.name} in {pair.when}"
    return Measure(worst.ratio, worst.error, tolerance, where, pair.rank, int(bool(why)), True, why)
