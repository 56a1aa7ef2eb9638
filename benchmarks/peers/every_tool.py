"""A whole model's case as a job of three steps, which every tool watches at once.

The faulty job must be more than 1e-4 from a right one, and the sound job within that. `check` is
represented by its judge, which gets the case's own model. The other tools get what suits them:

- Every job has two DP replicas, and the hash check runs with `cross_check=True`.
- No job has the distributed optimizer, whose gather would hide drift among DP replicas.
- The replica comparison tells shards from replicas by the one-rank shapes, not by Megatron's tags.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from mcore_gradfix import GuardReport, guard_report
from mcore_gradfix.compare.comparison import compare
from mcore_gradfix.compare.difference import worst
from mcore_gradfix.compare.rounding import nudged, tolerances
from mcore_gradfix.compare.step import Step
from mcore_gradfix.diff import diff
from mcore_gradfix.harness.calibration import judge_on
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.cases import Case, WholeModel
from mcore_gradfix.rigs.runner import ALL_ON, all_but, job_and_reference, new_folder

from . import invariants, msprobe_logs
from .guard_alone import Alarms, verdicts
from .replicas import differing_replicas, hashes_differ

STEPS, TIMEOUT = 3, 300.0


class _Seen(NamedTuple):
    """On one rank."""

    first_step: Step
    guard: GuardReport
    statistics: msprobe_logs.Logged
    hashes_differ: bool
    replicas: set[str]


class Study:
    def __init__(self, case: Case) -> None:
        assert isinstance(case.rig, WholeModel)
        self._case = case
        self._job, self._right, _ = job_and_reference(case)
        # The hash check has nothing to compare without DP replicas.
        self._layout = dataclasses.replace(case.layout, dp=max(2, case.layout.dp))
        # From other weights, so that no run that it judges has the same trace.
        others = {n: w.flip(0) if w.is_floating_point() else w for n, w in self._weights.items()}
        self._run(self._layout, ALL_ON, others, folder := new_folder(), steps=STEPS)
        self._invariants = invariants.learn(folder / "trace")

    @property
    def _weights(self) -> Mapping[str, Tensor]:
        return self._right.weights

    def alarms(self, is_on: bool) -> Alarms:
        """The one-rank run has the same patches, as it would for a fault that nobody knows."""
        patches = ALL_ON if is_on else all_but(self._case.patch)
        layout, weights, one, many = self._layout, self._weights, new_folder(), new_folder()
        (alone,) = self._run(Layout(), patches, weights, one)
        ranks = self._run(layout, patches, weights, many, STEPS)
        steps = [rank.first_step for rank in ranks]
        self._require(steps, is_wrong=not is_on)

        moved = nudged(weights, layout.world_size // layout.pp)
        (again,) = run_patched(lambda: Trainer(self._job, Layout(), moved).step(), 1, patches)
        reference = dataclasses.replace(alone.first_step, weights=weights)
        judge = judge_on(layout, reference, tolerances(reference, again), self._job.micro_batches)
        by_diff = diff(one / "recording", many / "recording")
        return {
            "guard": verdicts([rank.guard for rank in ranks]),
            "check": sorted({str(m.diagnosis) for m in judge.measure(steps).values() if not m.ok}),
            "diff": sorted({str(row.worst.diagnosis) for row in by_diff.rows if not row.worst.ok}),
            "msprobe": msprobe_logs.differing(alone.statistics, [r.statistics for r in ranks])[:3],
            "hash check": ["hashes differ"] * any(rank.hashes_differ for rank in ranks),
            "replica comparison": sorted({name for rank in ranks for name in rank.replicas})[:3],
            "TrainCheck": invariants.violations(self._invariants, many / "trace")[:3],
        }

    def _require(self, steps: list[Step], is_wrong: bool) -> None:
        """A job must be what it is said to be."""
        found = compare(steps, self._right)
        if (furthest := worst((found.grad_norm, *found.grads.values()))).is_off != is_wrong:
            raise RuntimeError(f"{self._case.name} is {furthest.error:g} from one rank")

    def _run(
        self,
        layout: Layout,
        patches: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        folder: Path,
        steps: int = 1,
    ) -> list[_Seen]:
        def on_a_rank() -> _Seen:
            trainer = Trainer(self._job, layout, weights)
            logged = msprobe_logs.watch(trainer, folder / "msprobe")
            with invariants.sampling(trainer.model, folder / "trace") as sampled:
                first, *_ = [sampled(trainer.step) for _ in range(steps)]
            with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor):
                hashes = hashes_differ(trainer.ddps)
            replicas = differing_replicas(trainer.chunks, weights)
            first = dataclasses.replace(first, weights={})
            return _Seen(first, guard_report(), logged(), hashes, replicas)

        ours = {"guard": "warn", "record": folder / "recording"}
        return run_patched(on_a_rank, layout.world_size, {**patches, **ours}, timeout=TIMEOUT)
