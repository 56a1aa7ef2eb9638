"""`apply()` and `revert()` in a running job, with a patch that has a collective of its own."""

import dataclasses
import time

import pytest

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.jobs import unpatched_reference
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.patching import agreement
from mcore_gradfix.rigs.gpt import gated_delta_net_job
from stacks import BASE

from .toy import SOUND, Toy, Weight, partial, rank

NAME, TP2 = "gdn_out_norm_sum", Layout(2)
JOB = dataclasses.replace(gated_delta_net_job(), micro_batches=1)
WAIT = 0.5


def train(before, steps, wait=WAIT):
    """`steps` are what to call before each. Gives, for each rank and step, the patch's state."""
    weights = unpatched_reference(JOB).weights

    def work():
        before()
        trainer, states = Trainer(JOB, TP2, weights), []
        agreement._WAIT_SECONDS, agreement._PATIENCE_SECONDS = 2 * wait, 2 * wait
        for change in steps:
            change()
            states.append(str(mcore_gradfix.status()[NAME].state))
            trainer.step()
        return states

    return run_ranks(work, 2, timeout=60)


def nothing():
    pass


def on_rank_1(change):
    return lambda: rank() == 1 and change()


def skip_it():
    mcore_gradfix.apply(skip=NAME)


pytestmark = pytest.mark.stack(BASE)  # the patch is not needed on every stack


@pytest.mark.parametrize(
    ("change", "step"),
    [
        pytest.param(mcore_gradfix.revert, 0, id="revert before the first step"),
        pytest.param(skip_it, 1, id="skip mid-run"),
        pytest.param(mcore_gradfix.revert, 1, id="revert mid-run", marks=pytest.mark.full),
        pytest.param(skip_it, 0, id="skip before the first step", marks=pytest.mark.full),
    ],
)
def test_a_rank_that_drops_a_patch_alone_keeps_it(change, step, capfd):
    steps = [nothing] * step + [on_rank_1(change), nothing]
    assert train(mcore_gradfix.apply, steps) == [["active"] * len(steps)] * 2
    assert "was dropped, since ranks with different patches" in capfd.readouterr().err


def test_that_holds_for_a_patch_that_only_has_hooks():
    steps = [nothing, on_rank_1(mcore_gradfix.revert), nothing]
    assert train(lambda: mcore_gradfix.apply(only=NAME), steps) == [["active"] * 3] * 2


def test_a_rank_that_applies_alone_stays_unpatched(capfd):
    assert train(nothing, [nothing, on_rank_1(mcore_gradfix.apply), nothing]) == [["off"] * 3] * 2
    assert "apply() was dropped" in capfd.readouterr().err


def test_a_change_on_every_rank_holds_at_once(capfd):
    steps = [nothing, mcore_gradfix.apply, mcore_gradfix.revert, mcore_gradfix.apply]
    assert train(nothing, steps, wait=10) == [["off", "active", "off", "active"]] * 2
    assert "WARNING" not in capfd.readouterr().err


def test_a_change_that_one_rank_makes_late_holds_from_the_step_after():
    def late():
        time.sleep(3 * WAIT * rank())
        mcore_gradfix.apply()
        agreement._PATIENCE_SECONDS = 20

    assert train(nothing, [nothing, late, nothing]) == [["off", "off", "active"]] * 2


def test_a_rank_that_catches_up_with_its_peers_is_not_put_off():
    def on_rank_0():
        return rank() == 0 and mcore_gradfix.apply()

    assert train(on_rank_0, [on_rank_1(mcore_gradfix.apply)], wait=2.5) == [["active"]] * 2


def test_a_rank_that_drops_its_sync_rules_alone_keeps_them():
    def work():
        mcore_gradfix.apply(only=[], sync={"unreduced.weight": "sum"})
        toy = Toy({**SOUND, "unreduced": Weight(partial)})
        toy.train()
        agreement._PATIENCE_SECONDS = WAIT
        if rank() == 1:
            mcore_gradfix.apply(only=[])
        toy.train(2)
        return toy.model["unreduced"].detach()

    first, second = run_ranks(work, 2, timeout=60)
    assert first.equal(second)
