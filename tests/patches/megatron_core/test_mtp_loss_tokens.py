import dataclasses
from unittest import mock

import pytest
import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from torch.utils.flop_counter import FlopCounterMode

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.mtp import gpt_mtp_job
from stacks import BASE
from tests.patches.failures import raises_on_a_rank, stops_with
from tests.patches.runs import full, patched, run_with, spot, unpatched
from tests.support import older_than

NAME = "mtp_loss_tokens"
JOBS = {per_token: gpt_mtp_job(per_token) for per_token in (True, False)}


@pytest.mark.parametrize(
    ("layout", "per_token"),
    [
        spot(Layout(cp=2), True),
        full(Layout(cp=2, dp=2), False),
        full(Layout(cp=2, dp=2), True),
        *(full(Layout(cp=4), per_token) for per_token in JOBS),
    ],
    ids=str,
)
def test_the_gradient_is_one_ranks_under_cp(layout, per_token):
    before, after = unpatched(JOBS[per_token], layout), patched(JOBS[per_token], layout, only=NAME)
    assert not after.wrong
    uses_no_count = per_token and older_than("megatron-core", "0.17")
    if uses_no_count or not older_than("megatron-core", "0.21"):
        assert after.is_identical_to(before)
        assert not after.status[NAME].notes
    else:
        assert any(name.startswith("mtp.") for name in before.wrong)


def test_without_cp_nothing_changes():
    after = patched(JOBS[False], Layout(dp=2), only=NAME)
    assert not after.wrong
    assert after.is_identical_to(unpatched(JOBS[False], Layout(dp=2)))


@pytest.mark.full
def test_it_works_under_a_dispatch_mode_such_as_a_flop_counter():
    def take_step(build):
        mcore_gradfix.apply(strict=True)
        trainer = build()
        with FlopCounterMode(display=False):
            return trainer.step()

    assert not run_with(JOBS[False], Layout(cp=2), take_step).wrong


@pytest.mark.stack(BASE)  # 0.21 has the fix, so the patch does not look
def test_an_unknown_copy_of_the_loss_is_warned_about():
    def work():
        mcore_gradfix.apply(strict=True)
        Layout(cp=2).initialize()
        MTPLossAutoScaler.apply(torch.ones(1), torch.ones(1))

    with raises_on_a_rank("MTP loss is computed by unknown code"):
        run_ranks(work, 2)


@pytest.mark.stack(BASE)
def test_cp_groups_that_change_with_the_batch_stop_a_loss_that_depends_on_them():
    def take_step(build):
        mcore_gradfix.apply()
        (trainer := build()).model.config.hybrid_context_parallel = True
        # Only the flag is wanted, and not the schedule that it chooses.
        with mock.patch.object(schedules, "get_model_config", lambda _: without_it):
            without_it = dataclasses.replace(trainer.model.config, hybrid_context_parallel=False)
            return trainer.step()

    assert not run_with(JOBS[True], Layout(cp=2), take_step).wrong
    with stops_with(NAME, "each batch has its own CP group"):
        run_with(JOBS[False], Layout(cp=2), take_step)
