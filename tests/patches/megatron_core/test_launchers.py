"""What real launchers do to the patches: replace them, or reach only some ranks."""

import functools
import time

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.patching import agreement
from mcore_gradfix.rigs.gpt import gpt_job
from mcore_gradfix.rigs.quadratic import FLAG, Setup
from tests.patches.failures import raises_on_a_rank
from tests.patches.runs import run_with


def test_a_patch_that_was_displaced_is_restored_before_the_model_is_built():
    def take_step(build):
        original = DistributedDataParallel.__init__
        mcore_gradfix.apply(strict=True)
        # As MindSpeed's repatch does: a new wrapper around the original that it had saved.
        theirs = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
        DistributedDataParallel.__init__ = theirs
        assert mcore_gradfix.status()[FLAG].state == "displaced"
        trainer = build()
        assert trainer.ddp.ddp_config.average_in_collective
        assert DistributedDataParallel.__init__.__wrapped__ is theirs
        return trainer.step()

    run = run_with(gpt_job(calculate_per_token_loss=False), Layout(dp=2), take_step)
    assert not run.wrong
    assert run.status[FLAG].state == "active"
    assert run.status[FLAG].notes[0].startswith("restored: another library replaced")


def run_on_three_ranks(options_of_rank_1, **options):
    def apply():
        if torch.distributed.get_rank() != 1:
            mcore_gradfix.apply(**options)
        elif callable(options_of_rank_1):
            options_of_rank_1()
        else:
            mcore_gradfix.apply(**options_of_rank_1)

    return Setup(3).run(apply)


def another_release():
    mcore_gradfix._engine._version = "0.0.1"
    mcore_gradfix.apply()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: None, "rank 1 has not applied the patches"),
        ({"skip": "grad_norm_shards"}, "differ in grad_norm_shards"),
        (another_release, "differ in mcore-gradfix 0.0.1"),
    ],
    ids=["unpatched", "another patch", "another release"],
)
def test_ranks_with_different_patches_stop_without_a_hang(options, message, monkeypatch):
    monkeypatch.setattr(agreement, "_WAIT_SECONDS", 0.2)
    with raises_on_a_rank(f"GradfixError: .*{message}"):
        run_on_three_ranks(options)


@pytest.mark.parametrize("options", [{}, {"skip": "zero2_running_sum"}], ids=str)
def test_ranks_that_differ_in_no_patch_of_this_job_train(options):
    assert run_on_three_ranks(options).is_right


@pytest.mark.full
def test_a_rank_that_is_slow_to_apply_the_patches_is_waited_for(monkeypatch):
    monkeypatch.setattr(agreement, "_WAIT_SECONDS", 0.2)

    def work():
        (setup := Setup(2)).initialize()
        time.sleep(torch.distributed.get_rank())
        mcore_gradfix.apply()
        shards = setup.step(setup.wrap(setup.ddp_config()))
        return all(grad.allclose(expected) for _, grad, expected in shards)

    assert all(run_ranks(work, 2))
