"""The training benchmark's instruments, its verdict, and a short run of it."""

import copy

import pytest
import torch

from benchmarks.training import saved, text
from benchmarks.training.cases import CASES, CONTROL, PATCHED, UNPATCHED
from benchmarks.training.measure import measure
from benchmarks.training.weights import assembled, distance, rounded_otherwise


@pytest.mark.parametrize("case", CASES)
def test_the_saved_runs_pass(case):
    assert saved.problems(saved.load(case)) == []


@pytest.mark.parametrize("quantity", ["drift", "norm"])
def test_a_patched_run_that_drifts_or_has_another_norm_fails(quantity):
    spoiled = copy.deepcopy(saved.load("ple"))
    spoiled["seeds"][0][PATCHED][quantity][0] += 0.001
    assert len(saved.problems(spoiled)) == 1


def test_shards_are_joined_and_one_replica_is_kept():
    whole = {"fc1.weight": torch.arange(8.0).view(4, 2), "norm": torch.zeros(2)}
    ranks = [
        {"fc1.weight": shard, "norm": torch.full((2,), float(rank))}
        for rank, shard in enumerate(whole["fc1.weight"].chunk(2))
    ]
    assert distance(assembled(ranks, whole, {}), whole) == 0
    assert distance(assembled(ranks, whole, {}, last_replica=True), whole) == pytest.approx(2**0.5)


def test_the_control_moves_each_weight_by_one_step_and_leaves_zeros():
    weight = torch.tensor([0.0, *[1.5, -1.5] * 20])
    moved = rounded_otherwise({"w": weight}, seed=0)["w"] - weight
    step = torch.finfo(weight.dtype).eps
    assert (moved[0], set(moved[1:].tolist())) == (0, {step, -step})


def test_an_epoch_has_no_window_twice():
    batches = text.TextBatches(windows=torch.arange(40)[:, None].repeat(1, text.LENGTH + 1))
    seen = torch.cat([batches.whole(number)[0][:, 0] for number in range(batches.in_an_epoch)])
    assert sorted(seen.tolist()) == [*range(40)]


def test_experts_drift_within_ten_steps_unless_patched():
    figures = measure(CASES["moe-ep1"], steps=10, seeds=[0])
    (runs,) = figures["seeds"]
    assert saved.problems(figures) == []
    assert runs[UNPATCHED]["drift"][0] > 0.1
    assert 0 < max(runs[run]["distance"][0] for run in (PATCHED, CONTROL)) < 0.01
    assert runs[UNPATCHED]["distance"][0] > 0.1
    assert runs[PATCHED]["held_out"] < figures["held_out_before"]
