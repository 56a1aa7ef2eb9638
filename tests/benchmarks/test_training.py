"""A short run of the training benchmark, and its verdict."""

import pytest
import torch

from benchmarks.training import saved, text
from benchmarks.training.cases import CASES, CONTROL, PATCHED, UNPATCHED
from benchmarks.training.measure import measure
from benchmarks.training.weights import assembled, distance


@pytest.fixture(scope="module")
def figures():
    to_train_on, held_out = text.prose()
    with pytest.MonkeyPatch.context() as patch:  # the whole exam takes longer than ten steps
        patch.setattr(text, "prose", lambda: (to_train_on, held_out[: 2 * text.SEQUENCES]))
        return measure(CASES["moe-ep1"], steps=10, seeds=[0])


def test_shards_are_joined_and_one_replica_is_kept():
    whole = {"fc1.weight": torch.arange(8.0).view(4, 2), "norm": torch.zeros(2)}
    ranks = [
        {"fc1.weight": shard, "norm": torch.full((2,), float(rank))}
        for rank, shard in enumerate(whole["fc1.weight"].chunk(2))
    ]
    assert distance(assembled(ranks, whole, {}), whole) == 0
    assert distance(assembled(ranks, whole, {}, last_replica=True), whole) == pytest.approx(2**0.5)


@pytest.mark.full  # the layouts' tests look for drift too
def test_experts_drift_within_ten_steps_unless_patched(figures):
    (runs,) = figures["seeds"]
    assert saved.problems(figures) == []
    assert runs[UNPATCHED]["drift"][0] > 0.1
    assert all(0 < runs[run]["distance"][0] < 0.01 for run in (PATCHED, CONTROL))
    assert runs[UNPATCHED]["distance"][0] > 0.1
    assert runs[PATCHED]["held_out"] < figures["held_out_before"]


@pytest.mark.full  # the layouts' tests look for drift too
def test_the_verdict_would_fail_patches_that_did_nothing(figures):
    (runs,) = figures["seeds"]
    drift, norm = saved.problems({"seeds": [runs | {PATCHED: runs[UNPATCHED]}]})
    assert "replicas differ" in drift
    assert "norm is not one rank's" in norm
