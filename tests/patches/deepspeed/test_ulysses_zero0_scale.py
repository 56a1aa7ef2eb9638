from dataclasses import replace

import deepspeed
import torch
from deepspeed.pipe import PipelineModule

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.ulysses import UlyssesJob as Job
from tests.patches.ratios import all_scaled_by, scaled_by
from tests.support import older_than

from .support import STRICT, parametrize, run_applied_late

NAME = "ulysses_zero0_scale"
AFFECTED = older_than("deepspeed", "0.14.3")
BF16 = {"bf16": {"enabled": True}}
# A gradient passes through about ten bf16 roundings of at most eps / 2, which add in quadrature.
BF16_TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps


def assert_fixed(job, right_anyway=(), tolerance=1e-4):
    before, after = job.run(), job.run(STRICT)
    assert all_scaled_by(after, 1, tolerance)
    if not AFFECTED:
        assert after.is_identical_to(before)
        assert (after.status[NAME].state, after.status[NAME].changes) == ("not_needed", ())
        return
    right = {name for name in before.reference.grads if any(part in name for part in right_anyway)}
    assert scaled_by(before, 1, tolerance) == right
    assert scaled_by(before, 1 / job.sp, tolerance) == before.reference.grads.keys() - right
    assert after.status[NAME].changes[0].endswith(f"(removed /{job.sp})")


@parametrize(["sp2"], sp2=Job(2), sp4=Job(4), sp2_dp2=Job(2, 2))
def test_zero_0_equals_zero_1_and_one_process(job):
    assert_fixed(job)
    zero_1 = replace(job, zero=1)
    after = zero_1.run(STRICT)
    assert not after.wrong
    assert after.is_identical_to(zero_1.run())


@parametrize(
    prescale=Job(2, 2, config={"prescale_gradients": True}),
    predivide=Job(2, config={"gradient_predivide_factor": 4.0}),
    predivide_by_the_world_size=Job(2, config={"gradient_predivide_factor": 2.0}),
    accumulation=Job(2, accumulation=3),
)
def test_other_ways_to_the_mean(job):
    assert_fixed(job)


@parametrize(
    bf16=Job(2, config=BF16),
    fp32_accumulation=Job(
        2, zero=1, accumulation=2, config={**BF16, "data_types": {"grad_accum_dtype": "fp32"}}
    ),
)
def test_bf16(job):
    assert_fixed(job, tolerance=BF16_TOLERANCE)


def test_sparse_gradients_are_not_scaled_twice():
    assert_fixed(Job(2, sparse=True), right_anyway=["embedding"])


@parametrize(sp2=Job(2, experts=True), sp2_dp2=Job(2, 2, experts=True))
def test_expert_gradients_are_not_scaled_twice(job):
    assert_fixed(job, right_anyway=["deepspeed_experts"])


def test_without_ulysses_nothing_changes():
    after = Job(dp=2).run(STRICT)
    assert after.is_identical_to(Job(dp=2).run())
    assert not after.status[NAME].changes


def test_an_engine_that_was_built_before_apply_is_still_fixed():
    assert not run_applied_late(Job(2)).wrong


def test_the_pipeline_engine_is_not_scaled_twice():
    """It reduces over data ranks alone, so its mean is right even if its grid reports Ulysses."""

    def work():
        mcore_gradfix.apply(**STRICT)
        deepspeed.init_distributed("gloo")
        layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(layer.weight)
        model = PipelineModule([layer], num_stages=1, loss_fn=lambda y, _: y.sum())
        model.mpu().get_sequence_parallel_world_size = lambda: 2
        model.mpu().get_sequence_parallel_group = lambda: torch.distributed.group.WORLD
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        assert engine.sequence_parallel_size == 2
        x = torch.tensor([[1.0 + 4 * torch.distributed.get_rank()]])
        engine.train_batch(iter([(x, x)]))
        return -layer.weight.item()

    assert run_ranks(work, 2) == [(1 + 5) / 2] * 2
