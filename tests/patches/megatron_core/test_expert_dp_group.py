import contextlib

import pytest

import mcore_gradfix
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.gpt import MOE, gpt_job
from tests.patches.failures import stops_with
from tests.patches.runs import one_rank, patched, run_with, unpatched
from tests.support import older_than

NAME = "expert_dp_group"
AFFECTED = older_than("megatron-core", "0.19")
GROUPED, SEQUENTIAL = gpt_job(**MOE, moe_grouped_gemm=True), gpt_job(**MOE)
SP2 = Layout(2, sp=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("job", "layout"),
    [
        (GROUPED, SP2),
        (SEQUENTIAL, SP2),
        (GROUPED, Layout(4, True, etp=2)),
        (GROUPED, Layout(dp=2, etp=2)),
    ],
    ids=["grouped", "sequential", "ETP below TP", "ETP above TP"],
)
def test_experts_at_ep_1(job, layout):
    before, after = unpatched(job, layout), patched(job, layout)
    assert not after.wrong
    assert not after.comparison.grad_norm.is_off
    if AFFECTED:
        grads = one_rank(job).grads
        used = {name for name, grad in grads.items() if ".experts." in name and grad.any()}
        assert set(before.wrong) == used != set()
        assert after.status[NAME].changes[0].startswith("8 parameters of experts")
    else:
        assert after.is_identical_to(before, norm=True)
        assert not after.status[NAME].changes


@pytest.mark.parametrize("layout", [Layout(2, True, etp=2), Layout(2, True, ep=2)], ids=str)
def test_layouts_that_were_right_are_unchanged(layout):
    after = patched(GROUPED, layout, only=NAME)
    assert after.is_identical_to(unpatched(GROUPED, layout))
    assert not after.status[NAME].changes


def test_apply_after_ddp_stops_only_a_job_that_needs_the_patch():
    def take_step(build):
        trainer = build()
        mcore_gradfix.apply()
        return trainer.step()

    assert not run_with(GROUPED, Layout(2, True, ep=2), take_step).wrong
    with stops_with(NAME, "too late: 8 expert") if AFFECTED else contextlib.nullcontext():
        assert not run_with(GROUPED, SP2, take_step).wrong
