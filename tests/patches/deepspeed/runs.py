"""One step on DeepSpeed's engine, against plain autograd in one process."""

from dataclasses import dataclass

import pytest
import torch

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from rigs.ulysses import step_and_measure

STRICT = {"strict": True}
LR = 8.0  # large, so that the rounding of a weight is small beside its update


@dataclass
class Run:
    ranks: list
    expected: dict
    status: dict

    def scaled_by(self, factor, tolerance=1e-4):
        """The parameters whose gradient is `factor` times the right one, on every rank."""
        return {
            name
            for name, grad in self.expected.items()
            if all(
                (rank[name] - factor * grad).norm() <= tolerance * factor * grad.norm()
                for rank in self.ranks
            )
        }

    def all_scaled_by(self, factor, tolerance=1e-4):
        return self.scaled_by(factor, tolerance) == set(self.expected)

    def is_identical_to(self, other):
        pairs = zip(self.ranks, other.ranks, strict=True)
        return all(torch.equal(ours[name], theirs[name]) for ours, theirs in pairs for name in ours)


def run(job, patch=None, late=False):
    def work():
        if patch is not None and not late:
            mcore_gradfix.apply(**patch)
        engine = job.engine(LR)
        if late:
            mcore_gradfix.apply(**patch)
        job.backward(engine, 0)
        return step_and_measure(engine, LR), mcore_gradfix.status()

    ranks, statuses = zip(*run_ranks(work, job.sp * job.dp), strict=True)
    (expected,) = run_ranks(job.plain_gradients, 1)
    assert all(grad.any() for grad in expected.values())
    return Run(ranks, expected, statuses[0])


def parametrize(**jobs):
    return pytest.mark.parametrize("job", jobs.values(), ids=jobs.keys())
