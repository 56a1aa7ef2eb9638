"""What `frameworks.deepspeed` says of a real engine, and the services that follow from it."""

import importlib
import sys

import pytest
import torch.distributed as dist

import mcore_gradfix
from mcore_gradfix.cpu import RankError, run_ranks
from mcore_gradfix.frameworks.deepspeed import FRAMEWORK
from mcore_gradfix.launch.switch import follow_the_job
from mcore_gradfix.patching import agreement
from mcore_gradfix.rigs.ulysses import UlyssesJob, step_and_measure

from .parts import assert_parts_make_the_whole, named_parts

NAME, JOB, LR = "sparse_predivide", UlyssesJob(dp=2), 0.1
AFFECTED = UlyssesJob(dp=2, sparse=True, config={"gradient_predivide_factor": 4.0})
pytestmark = pytest.mark.spot


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_the_reduced_gradients_are_plain_autograds(zero):
    job = UlyssesJob(dp=3, zero=zero)  # three ranks, so that ZeRO-3 pads

    def work():
        engine = job.engine(LR)
        job.backward(engine, 0)
        return named_parts(FRAMEWORK, engine, engine.module.named_parameters())

    assert_parts_make_the_whole(run_ranks(work, 3), job.run().reference.grads)


@pytest.mark.parametrize("accumulated_in", ["fp32", "bf16"], ids=["bf16 optimizer", "ZeRO-1"])
def test_in_bf16_they_are_what_the_update_uses(accumulated_in):
    config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": accumulated_in}}
    job, lr = UlyssesJob(dp=2, zero=1, config=config), 8.0  # an update far above rounding

    def work():
        engine = job.engine(lr)
        job.backward(engine, 0)
        parts = named_parts(FRAMEWORK, engine, engine.module.named_parameters())
        return parts, step_and_measure(engine, lr)

    parts, used = zip(*run_ranks(work, 2), strict=True)
    assert_parts_make_the_whole(parts, used[0])


def train(first, job=JOB, before_the_step=lambda: None):
    def work():
        agreement._WAIT_SECONDS, agreement._PATIENCE_SECONDS = 0.3, 2.0
        first()
        engine = job.engine(LR)
        before_the_step()
        for step in range(2):
            job.backward(engine, step)
            engine.step()
        return str(mcore_gradfix.status()[NAME].state)

    return run_ranks(work, 2, timeout=60)


def test_a_rank_without_the_patches_is_noticed(capfd):
    train(lambda: dist.get_rank() == 0 and mcore_gradfix.apply())
    assert "rank 1 has not applied the patches" in capfd.readouterr().err


def test_a_rank_without_the_patches_stops_a_job_that_needs_one():
    with pytest.raises(RankError, match="rank 1 has not applied the patches, which this job needs"):
        train(lambda: dist.get_rank() == 0 and mcore_gradfix.apply(), AFFECTED)


def test_nor_is_it_waited_for_where_buckets_are_compared():
    job = UlyssesJob(dp=2, zero=2)
    assert train(lambda: dist.get_rank() == 0 and mcore_gradfix.apply(), job) == ["active", "off"]


def test_ranks_with_other_patches_stop():
    with pytest.raises(RankError, match=f"differ in {NAME}"):
        train(lambda: mcore_gradfix.apply(skip=[NAME] * dist.get_rank()))


def test_ranks_that_agree_get_one_line_for_a_change_and_no_warning(capfd):
    train(lambda: mcore_gradfix.apply(strict=True), AFFECTED)
    _greeting, line = (
        line for line in capfd.readouterr().err.splitlines() if "[mcore_gradfix]" in line
    )
    assert f"{NAME}: 1 parameter with sparse gradients" in line


def test_one_rank_cannot_revert_alone(capfd):
    def revert_on_rank_1():
        if dist.get_rank() == 1:
            mcore_gradfix.revert()

    assert train(mcore_gradfix.apply, before_the_step=revert_on_rank_1) == ["active"] * 2
    assert "revert() was dropped" in capfd.readouterr().err


def test_all_ranks_can():
    assert train(mcore_gradfix.apply, before_the_step=mcore_gradfix.revert) == ["off"] * 2


def test_a_patch_that_another_library_displaced_is_restored():
    def displace():
        from deepspeed.runtime.engine import DeepSpeedEngine

        original = DeepSpeedEngine.sparse_allreduce
        mcore_gradfix.apply()
        DeepSpeedEngine.sparse_allreduce = original
        assert mcore_gradfix.status()[NAME].state == "displaced"

    assert train(displace) == ["active"] * 2


def test_the_launcher_forwards_our_variables_to_other_hosts():
    def work():
        sys.modules.pop("deepspeed.launcher.runner", None)
        follow_the_job()
        return importlib.import_module("deepspeed.launcher.runner").EXPORT_ENVS

    assert any(map("MCORE_GRADFIX_GUARD".startswith, *run_ranks(work, 1)))
