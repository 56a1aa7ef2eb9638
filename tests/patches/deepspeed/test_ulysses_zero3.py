"""Both ZeRO-3 patches: the group that parameters are partitioned over, and the scale."""

import deepspeed
import pytest
import torch
from torch.distributed.nn import functional

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.ulysses import LR, SequenceMpu, step_and_measure
from mcore_gradfix.rigs.ulysses import UlyssesJob as Job
from tests.patches.failures import raises_on_a_rank
from tests.patches.ratios import all_scaled_by
from tests.support import older_than

from .support import STRICT, parametrize, run_applied_late

GROUP, SCALE = "ulysses_zero3_group", "ulysses_zero3_scale"
ALL_REDUCE = {"reduce_scatter": False}
JOB = Job(2, 2, zero=3, zero_config=ALL_REDUCE)


def weights_after_a_step(patched):
    if patched:
        mcore_gradfix.apply(**STRICT)
    engine = JOB.engine(LR)
    JOB.backward(engine, 0)
    engine.step()
    with deepspeed.zero.GatheredParameters(engine.module.head.weight):
        return engine.module.head.weight.detach().clone()


def test_ranks_diverge_until_patched():
    for patched in (False, True):
        first, *others = run_ranks(lambda patched=patched: weights_after_a_step(patched), 4)
        assert all(torch.equal(first, other) for other in others) == patched


@parametrize(["sp2_dp2"], sp2_dp2=JOB, sp2=Job(2, zero=3, accumulation=2, zero_config=ALL_REDUCE))
def test_the_gradient_is_one_processs(job):
    after = job.run(STRICT)
    assert not after.wrong
    assert after.status[GROUP].changes[0].startswith("4 parameters partitioned")
    assert not after.status[SCALE].notes


def test_without_ulysses_nothing_changes():
    job = Job(dp=2, zero=3)
    after = job.run({**STRICT, "enable": SCALE})
    assert not after.wrong
    assert after.is_identical_to(job.run())
    assert not after.status[GROUP].changes + after.status[SCALE].changes


def step_under_zero_init(axis, patched):
    if patched:
        mcore_gradfix.apply(**STRICT)
    deepspeed.init_distributed("gloo")
    mpu = SequenceMpu(JOB.sp)
    model = JOB.model(mpu)
    group = getattr(mpu, f"get_{axis}_parallel_group")()
    deepspeed.zero.Init(module=model, data_parallel_group=group, dtype=torch.float32)
    engine = JOB.engine(LR, mpu, model)
    JOB.backward(engine, 0)
    return step_and_measure(engine, LR), mcore_gradfix.status()[GROUP].changes


def test_zero_init_with_the_right_group_is_unchanged():
    before = run_ranks(lambda: step_under_zero_init("sequence_data", False), 4)[0]
    grads, changes = run_ranks(lambda: step_under_zero_init("sequence_data", True), 4)[0]
    torch.testing.assert_close(grads, before[0], rtol=0, atol=0)
    assert not changes


def test_zero_init_with_the_wrong_group_is_stopped():
    with raises_on_a_rank(r"Give zero\.Init the sequence-data-parallel group"):
        run_ranks(lambda: step_under_zero_init("data", True), 4)


def test_apply_after_initialize_says_that_it_came_too_late():
    with raises_on_a_rank("came too late: 4 parameters"):
        run_applied_late(JOB)


def test_a_checkpoint_of_the_diverged_job_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # 0.14 predates that default

    def work(resume):
        if resume:
            mcore_gradfix.apply(**STRICT)
        engine = JOB.engine(LR)
        return engine.load_checkpoint(tmp_path) if resume else engine.save_checkpoint(tmp_path)

    run_ranks(lambda: work(resume=False), 4)
    with raises_on_a_rank("GradfixError: .*written without the patch.*initial weights"):
        run_ranks(lambda: work(resume=True), 4)


@parametrize(["sp2_dp2"], sp2_dp2=Job(2, 2, zero=3), sp4=Job(4, zero=3))
def test_reduce_scatter_divides_by_sp_so_the_user_has_to_choose(job):
    skipped, enabled = job.run({"skip": SCALE}), job.run({**STRICT, "enable": SCALE})
    assert not enabled.wrong
    if older_than("deepspeed", "0.20"):
        assert all_scaled_by(skipped, 1 / job.sp)
        assert enabled.status[SCALE].changes[0].endswith(f"(removed /{job.sp})")
        with raises_on_a_rank(f"GradfixError: .*enable='{SCALE}'.*skip='{SCALE}'"):
            job.run({})
    else:
        assert enabled.is_identical_to(job.run({}))
        assert enabled.status[SCALE].state == "not_needed"


@pytest.mark.stack("deepspeed-0.14.2", "deepspeed-0.19.9")
@pytest.mark.parametrize("join", ["all_gather", "all_reduce"])
def test_a_loss_that_makes_up_for_it_trains_as_it_is(join):
    job = Job(2, zero=3)

    def build():
        engine = job.engine(LR)
        collective = getattr(functional, join)
        engine.module.register_forward_hook(
            lambda _, __, loss: sum(
                collective(loss[None], group=engine.mpu.get_sequence_parallel_group())
            ).sum()
        )
        return engine

    run = job.run({}, build)
    assert not run.wrong
    assert "makes up for" in run.status[SCALE].notes[0]
