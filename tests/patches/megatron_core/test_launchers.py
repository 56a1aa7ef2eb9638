"""What real launchers do to the patches: replace them, or reach only some ranks."""

import functools

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel

import mcore_gradfix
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


def run_on_three_ranks(options_of_rank_1):
    def apply():
        options = {"strict": True, FLAG: False}
        if torch.distributed.get_rank() != 1:
            mcore_gradfix.apply(**options)
        elif options_of_rank_1 is not None:
            mcore_gradfix.apply(**options, **options_of_rank_1)

    return Setup(3).run(apply)


@pytest.mark.parametrize(
    ("options", "message"),
    [(None, "rank 1 has not applied the patches"), ({"skip": "lora_tp_sync"}, "differ in lora_tp")],
)
def test_ranks_with_different_patches_are_noticed_without_a_hang(options, message, monkeypatch):
    monkeypatch.setattr(agreement, "_WAIT_SECONDS", 0.2)
    with raises_on_a_rank(f"GradfixError: .*{message}"):
        run_on_three_ranks(options)


def test_ranks_with_the_same_patches_pass():
    assert run_on_three_ranks({}).is_right
