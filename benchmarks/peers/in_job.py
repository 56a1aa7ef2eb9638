"""Train a case for a few steps under the guard, then ask the peers that compare weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

import torch

import mcore_gradfix
from mcore_gradfix.compare.step import Step
from mcore_gradfix.harness.trainer import Trainer

from ..cost.guard import timing_the_guard
from . import jobs
from .cases import Case
from .outcome import Outcome, timed
from .replicas import differing_replicas, hashes_differ


@dataclass(frozen=True)
class Training:
    error: float | None
    """Against one rank."""
    step_cpu_seconds: float
    """Of the last step, without the guard. Like every time here, it is summed over the ranks."""
    outcomes: dict[str, Outcome]


def train(case: Case) -> Training:
    ranks = jobs.on_each_rank(case, jobs.reference(case.setup), _on_a_rank, guard="warn")
    first_steps, step_seconds, outcomes = zip(*ranks, strict=True)
    return Training(
        jobs.error_against_one_rank(case, first_steps),
        sum(step_seconds),
        {tool: _over_ranks([rank[tool] for rank in outcomes]) for tool in outcomes[0]},
    )


def _on_a_rank(trainer: Trainer) -> tuple[Step, float, dict[str, Outcome]]:
    steps = []
    guard_seconds = 0.0
    for _ in range(jobs.STEPS):
        spent: list[float] = []
        with timing_the_guard(spent):
            step, seconds = timed(trainer.step)
        steps.append(step)
        guard_seconds += sum(spent)
    report = mcore_gradfix.guard_report()
    if len(report.steps) != jobs.STEPS:
        raise RuntimeError(f"the guard did not look at every step: {report}")

    # The CPU stack's redirection of tensor calls would slow the peers down.
    with torch._C.DisableTorchFunction(), mock.patch.object(torch.Tensor, "cuda", lambda t: t):
        differ, hash_seconds = timed(lambda: hashes_differ(trainer.ddps))
        names, replica_seconds = timed(lambda: differing_replicas(trainer.chunks, trainer.weights))
    outcomes = {
        "guard": Outcome([finding.verdict.value for finding in report.findings], guard_seconds),
        "hash check": Outcome(["hashes differ"] if differ else [], hash_seconds),
        "replica comparison": Outcome([*names], replica_seconds),
    }
    return dataclasses.replace(steps[0], weights={}), seconds - sum(spent), outcomes


def _over_ranks(ranks: Sequence[Outcome]) -> Outcome:
    alarms = sorted({alarm for rank in ranks for alarm in rank.alarms})
    return Outcome(alarms, sum(rank.cpu_seconds for rank in ranks))
