"""The collectives and the memory that the patches add to a step. Nothing is timed."""

import functools

import pytest
import torch

from benchmarks.cost import collectives, pairs, work
from benchmarks.cost.megatron import JOBS
from benchmarks.cost.memory import peak_tensor_bytes
from benchmarks.cost.show import REASONS, extra_calls
from benchmarks.cost.sizes import TINY, Size
from benchmarks.cost.turns import live_job

TWO_LAYERS = Size(2, 16, {})
EXPERTS = {"reduce_scatter_tensor_coalesced SUM": 1, "allgather_into_tensor_coalesced": 2}
EXTRA_CALLS = {
    "dense, DP=2": {},
    "dense, TP=2": {},
    "PLE, packed, TP=2": EXPERTS,
    "gated delta net with LoRA, TP=2": {},
    "MoE with auxiliary losses, TP=2, EP=1": EXPERTS,
    "MTP, CP=2": {"allgather": 1, "allreduce SUM": 1, "send": 1, "recv": 1},
}
# The other jobs show both of its kinds.
FURTHER = {"PLE, packed, TP=2": pytest.mark.full}


def measured(job, patched, *measures, size=TWO_LAYERS):
    """On the first rank, each in a step of its own."""
    with live_job(functools.partial(JOBS[f"Megatron, {job}"], size), patched) as ask:
        return [ask(measure)[0] for measure in measures]


@pytest.mark.parametrize("job", [pytest.param(j, marks=FURTHER.get(j, ())) for j in EXTRA_CALLS])
def test_a_step_gains_only_these_collectives(job):
    (before,), (after,) = (measured(job, patched, collectives.count) for patched in (False, True))
    assert before
    extra = {
        (each["kind"], each["caller"]): each["calls"][1] - each["calls"][0]
        for each in extra_calls([*collectives.side_by_side(before, after)])
    }
    assert sorted((kind, calls) for (kind, _), calls in extra.items()) == sorted(
        EXTRA_CALLS[job].items()
    )
    assert extra.keys() <= REASONS.keys()


@pytest.mark.full  # slow, and `make bench-cost` counts every job
def test_a_step_gains_under_three_percent_of_python_calls():
    job, counts = "MoE with auxiliary losses, EP=2", (work.count,) * 2  # the first has one-off work
    before, after = (measured(job, each, *counts, size=TINY)[1]["calls"] for each in (False, True))
    assert after / before < 1.03


def peak_of_a_kilobyte(_):
    smaller, larger = (peak_tensor_bytes(functools.partial(torch.ones, n)) for n in (1000, 1250))
    return larger - smaller


def test_a_step_gains_no_memory():
    (before,) = measured("dense, TP=2", False, peak_tensor_bytes)
    after, kilobyte = measured("dense, TP=2", True, peak_tensor_bytes, peak_of_a_kilobyte)
    assert round(after / before, 2) <= 1
    assert kilobyte == 1000


def test_work_is_counted_exactly():
    def step():
        return (torch.ones(2) * 2).view(-1).tolist(), bool(torch.ones(1))

    found = work.count(step)
    assert (found["operators"], found["reads"]) == (4, 2)
    assert (
        work.count(lambda: (step(), step()))["calls"] > found["calls"] == work.count(step)["calls"]
    )


def test_a_slowdown_is_told_from_noise():
    unpatched = [1.0] * 12
    noise = [1 + step / 1000 for step in range(-6, 6)]
    control = pairs.ratio(noise, unpatched)
    assert (control["low"], control["high"]) == (noise[2], noise[9])  # the sign test's, for 12
    assert pairs.ratio([n + 0.02 for n in noise], unpatched)["low"] > control["high"]


def test_a_rank_that_fails_does_not_leave_the_benchmark_waiting():
    with pytest.raises(RuntimeError, match="ended early"), live_job(lambda: 1 / 0, False) as ask:
        ask(collectives.count)
