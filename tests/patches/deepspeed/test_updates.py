"""Muon and AdamW over ZeRO's stages, precisions, offload and a resume: right, or stopped."""

import dataclasses

import deepspeed
import pytest
import torch

from mcore_gradfix import apply
from mcore_gradfix.rigs import engine_updates
from tests.patches.rows import is_right

_AS_MUON_AND_ADAM = (
    *("bf16 resumes", "fp16", "zero1 resumes", "zero1 bf16 fp32sum resumes", "zero2 several"),
    *("zero2 all_reduce offload resumes", "zero3 offload resumes", "zero3 resumes"),
)
_SCALED = ("zero2 fp16 growing", "zero3 fp16 growing resumes", "zero2 offload fp16 growing")
_STOPPED_BEFORE_0_19_8 = {
    "muon": "plain SGD",
    "muon zero1 bf16 fp32sum": "plain SGD",
    "muon zero2 offload": "plain SGD",
    "muon zero2 fp16": "divided by the loss scale",
}
newest = pytest.mark.stack("deepspeed-0.19.9", "deepspeed-0.20.3", "deepspeed-0.20.4")
older = pytest.mark.stack("deepspeed-0.17.6", "deepspeed-0.18.3", "deepspeed-0.18.5")


def wrong_among(jobs, patches):
    found = engine_updates.attempts(jobs, patches)
    return [words for words, run in found.items() if isinstance(run, str) or not is_right(run)]


@newest
@pytest.mark.parametrize("optimizer", ["muon", pytest.param("", marks=pytest.mark.full)])
def test_three_updates_are_those_of_plain_torch(optimizer):
    jobs = [f"{each} clips" for each in _AS_MUON_AND_ADAM] + [*_SCALED]
    assert not wrong_among([f"{optimizer} {each}" for each in jobs], {})


@newest
@pytest.mark.full
@pytest.mark.parametrize("words", ["zero0", "zero2 offload", "zero1 clips"])
def test_muon_under_autotp(words):
    run = engine_updates.run(None, {}, f"muon autotp {words}")
    assert is_right(run)


@newest
@pytest.mark.full
def test_without_clipping_muon_moves_the_weights_as_it_did():
    jobs = ["muon zero1", "muon zero2 bf16", "muon zero2 offload", "muon zero3 fp16"]
    before, after = (engine_updates.attempts(jobs, each) for each in (None, {}))
    for words in jobs:
        for theirs, ours in zip(before[words].steps, after[words].steps, strict=True):
            assert all(map(torch.equal, theirs.grads.values(), ours.grads.values()))


@older
@pytest.mark.full
def test_an_older_release_stops_exactly_the_jobs_that_it_gets_wrong():
    stopped, skip = [*_STOPPED_BEFORE_0_19_8], {"skip": "muon_old_releases"}
    assert wrong_among(stopped, skip) == stopped
    for words, error in engine_updates.attempts(stopped, {}).items():
        assert _STOPPED_BEFORE_0_19_8[words] in error
        assert "Upgrade to DeepSpeed 0.19.8" in error
    assert not wrong_among(["muon zero1 clips", "muon zero2 several", "muon zero2 bf16"], {})


@newest
def test_fp16_autocast_stops_muon_under_zero_alone():
    assert wrong_among(["muon zero2 autocast"], {"skip": "muon_loss_scale"})
    found = engine_updates.attempts(["muon zero2 autocast", "muon autocast"], {})
    assert "divides Muon's update by the loss scale" in found["muon zero2 autocast"]
    assert is_right(found["muon autocast"])


@pytest.mark.stack("deepspeed-0.20.4")
def test_a_late_apply_takes_the_dummy_step_back(monkeypatch):
    initialize = deepspeed.initialize

    def then_apply(*args, **kwargs):
        return initialize(*args, **kwargs), apply()

    monkeypatch.setattr(deepspeed, "initialize", lambda *a, **k: then_apply(*a, **k)[0])
    job, rule = engine_updates.job_of("zero0 fp16")
    without_decay = job, dataclasses.replace(rule, weight_decay=0.0)
    monkeypatch.setattr(engine_updates, "job_of", lambda _: without_decay)
    assert not engine_updates.run(None, None, "late").wrong
