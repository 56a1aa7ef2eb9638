"""One step on DeepSpeed's engine, against plain autograd in one process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mcore_gradfix
from mcore_gradfix.compare.difference import TOLERANCE
from mcore_gradfix.cpu import run_ranks

from .ulysses import UlyssesJob, step_and_measure

LR = 8.0  # large, so that the rounding of a weight is small beside its update


@dataclass
class Run:
    ranks: tuple[dict[str, Tensor], ...]
    expected: dict[str, Tensor]
    status: dict[str, mcore_gradfix.PatchStatus]

    def scaled_by(self, factor: float, tolerance: float = TOLERANCE) -> set[str]:
        """The parameters whose gradient is `factor` times the right one, on every rank."""
        return {
            name
            for name, grad in self.expected.items()
            if all(
                (rank[name] - factor * grad).norm() <= tolerance * factor * grad.norm()
                for rank in self.ranks
            )
        }

    def all_scaled_by(self, factor: float, tolerance: float = TOLERANCE) -> bool:
        return self.scaled_by(factor, tolerance) == set(self.expected)

    def is_identical_to(self, other: "Run") -> bool:
        pairs = zip(self.ranks, other.ranks, strict=True)
        return all(torch.equal(ours[name], theirs[name]) for ours, theirs in pairs for name in ours)


def run(job: UlyssesJob, patch: Mapping[str, Any] | None = None, late: bool = False) -> Run:
    """`patch` holds the arguments of `apply()`, which comes after the engine is built if `late`."""

    def work() -> tuple[dict[str, Tensor], dict[str, mcore_gradfix.PatchStatus]]:
        if patch is not None and not late:
            mcore_gradfix.apply(**patch)
        engine = job.engine(LR)
        if patch is not None and late:
            mcore_gradfix.apply(**patch)
        job.backward(engine, 0)
        return step_and_measure(engine, LR), mcore_gradfix.status()

    ranks, statuses = zip(*run_ranks(work, job.sp * job.dp), strict=True)
    (expected,) = run_ranks(job.plain_gradients, 1)
    assert all(grad.any() for grad in expected.values())
    return Run(ranks, expected, statuses[0])
