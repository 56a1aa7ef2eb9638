"""What the patches keep between calls must survive an overflow, a checkpoint and `revert()`."""

import dataclasses
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mcore_gradfix
from mcore_gradfix.harness.deepspeed.drivers import DRIVERS
from mcore_gradfix.harness.deepspeed.job import STEPS
from mcore_gradfix.harness.deepspeed.reference import plain_torch
from mcore_gradfix.harness.deepspeed.steps import on_deepspeed
from mcore_gradfix.harness.deepspeed.training import Training
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs import accumulation
from tests.patches.rows import is_right

from .test_every_setting import ON

pytestmark = pytest.mark.stack("deepspeed-0.18.5")
full = functools.partial(pytest.param, marks=pytest.mark.full)


def take_step(training, engine, places, factor=1.0):
    for place in places:
        engine.backward(training.subject.loss(engine, training.model, place) * factor)
        engine.step()


@pytest.mark.parametrize(
    "job", ["zero2 offload fp16 unused", "zero3 fp16 unused", full("zero2 fp16"), full("fp16")]
)
def test_a_step_that_overflows_leaves_nothing_behind(job):
    def drive(training):
        engine = training.engine(training.job.micro_batches)
        for places in training.steps(engine):
            # On the first step's batches, which use a weight that later steps do not.
            take_step(training, engine, training.places(0), factor=float("inf"))
            assert not engine.was_step_applied()
            for place in places:
                engine.backward(training.loss(engine, place))
                engine.step()

    assert is_right(accumulation.run(None, ON, job, drive=drive))


@pytest.mark.parametrize("job", ["zero2 offload bf16", full("zero3 bf16"), full("zero1 fp16")])
def test_a_checkpoint_resumes_across_the_patches(job, tmp_path):
    """The step is right either way, with one micro-batch, so the weights must be the same."""

    def work(saves, tag):
        training = Training(dataclasses.replace(accumulation.job_of(job), micro_batches=1), 0.0)
        engine = training.engine(1)
        training.note_weights(engine)
        if saves:
            take_step(training, engine, training.places(0))
            engine.save_checkpoint(tmp_path, tag)
        else:
            engine.load_checkpoint(tmp_path, tag)
        take_step(training, engine, training.places(1))
        training.note_weights(engine)
        return training.applied()[0]

    def moved(saves, tag, patches):
        return run_patched(functools.partial(work, saves, tag), 2, patches)[0]

    whole = moved(True, "unpatched", None)
    others = (
        moved(False, "unpatched", ON),
        moved(True, "patched", ON),
        moved(False, "patched", None),
    )
    assert all(each.any() for each in whole.values())
    assert all(run[name].equal(whole[name]) for run in others for name in whole)


def test_after_revert_a_direct_backward_is_divided_once_by_upstream_alone():
    def drive(training):
        engine = training.engine(training.job.micro_batches)
        for places in training.steps(engine):
            for place in places:
                training.loss(engine, place).backward()
                engine.step()
            mcore_gradfix.revert()

    run = accumulation.run(None, ON, "zero2", drive=drive)
    assert run.status["gas_direct_backward"].changes
    assert is_right(run)


def test_three_micro_batches_count_a_third_each():
    job = dataclasses.replace(accumulation.job_of("zero2 offload logits penalty"), micro_batches=3)
    assert is_right(on_deepspeed(job, plain_torch(job), ON))


class HostSyncs(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


def test_only_the_comparison_of_buckets_adds_a_host_sync():
    jobs = ["zero2 offload several", "zero3 unused", "fp16 moe", "moe several", "zero2 autocast"]

    def work():
        mcore_gradfix.status()  # the trials read numbers, once
        counts = []
        for job in map(accumulation.job_of, jobs):
            with HostSyncs() as syncs:
                DRIVERS[job.driver](Training(job, 1.0))
            counts.append(syncs.count)
        return counts

    others = {**ON, "only": {*ON["only"]} - {"zero_uneven_parameters"}}
    before, without, after = (run_patched(work, 2, patches)[0] for patches in (None, others, ON))
    assert all(0 < ours <= theirs for ours, theirs in zip(without, before, strict=True))
    assert after == [n + STEPS * ("zero" in job) for n, job in zip(without, jobs, strict=True)]
