"""An `apply()` that comes after the model is built mends the job, or stops it."""

import pytest

import mcore_gradfix
from mcore_gradfix.cpu import RankError, run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.catalogue.common import CORE_0_19, DP2
from mcore_gradfix.rigs.optimizers import staged_mtp_trainer
from mcore_gradfix.rigs.updates import fully_sharded
from stacks import BASE

PP2 = Layout(pp=2)


def train_after_a_late_apply(decoupled_lr):
    trainer = staged_mtp_trainer(PP2, decoupled_lr)
    weight = trainer.model.embedding.word_embeddings.weight
    before, error = weight.detach().clone(), None
    mcore_gradfix.apply()
    try:
        trainer.step()
    except mcore_gradfix.GradfixError as raised:
        error = str(raised)
    return error, not weight.equal(before), weight.detach()


@pytest.mark.stack(BASE)
def test_what_one_stage_finds_stops_every_stage_before_the_update():
    for error, has_moved, _ in run_ranks(lambda: train_after_a_late_apply(0.1), 2):
        assert "mtp_embedding_optimizer: apply() came too late" in error
        assert "MCORE_GRADFIX_SKIP=mtp_embedding_optimizer" in error
        assert not has_moved


def test_with_one_rate_the_same_job_trains_and_its_copies_stay_equal():
    (*first, embedding), (*last, copy) = run_ranks(lambda: train_after_a_late_apply(None), 2)
    assert first == last == [None, True]
    assert embedding.equal(copy)


@pytest.mark.stack(CORE_0_19)
def test_a_step_that_fully_shard_has_taken_stops_the_job():
    with pytest.raises(RankError, match=r"fsdp_dummy_step: apply\(\) came too late"):
        fully_sharded(DP2, lambda: None, then=mcore_gradfix.apply)


@pytest.mark.stack(BASE, "mcore-0.21.0")
def test_without_such_a_step_it_trains_and_hears_that_groups_may_be_merged():
    run = fully_sharded(DP2, lambda: None, then=mcore_gradfix.apply)
    assert not run.wrong
    assert "has merged them" in run.statuses[0]["fsdp_param_groups"].warnings[0]
