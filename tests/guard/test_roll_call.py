"""No rank enters a collective of ours alone, and none is blamed for being slow."""

import re
import time

import pytest
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

import mcore_gradfix
from mcore_gradfix import GuardError, GuardReport
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.patching import agreement

from .toy import (
    SOUND,
    TP2,
    Model,
    Toy,
    Weight,
    agreed,
    guard,
    partial,
    rank,
)

WAIT = 0.2


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(agreement, "_WAIT_SECONDS", WAIT)


def fall_behind(waits=2.5):
    time.sleep(waits * WAIT)


def groups_of_two_models():
    """One is on ranks 0 and 1, the other on 2 and 3."""
    TP2.initialize()
    groups = ProcessGroupCollection.use_mpu_process_groups()
    alone = [dist.new_group([each]) for each in range(4)][rank()]
    for name in vars(groups):
        if "dp" in name:
            setattr(groups, name, alone)
    return groups


def reducer(weights, groups):
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=4, **TP2.config)
    ddp = DistributedDataParallel(
        config, DistributedDataParallelConfig(), Model(config, weights), pg_collection=groups
    )
    return lambda: finalize_model_grads([ddp], pg_collection=groups)


@pytest.mark.parametrize(
    ("odd_one", "evidence"),
    [
        (None, "rank 0 has not applied any"),
        ({}, "rank 0 differs in .*guard=raise"),
        ({"guard": "raise", "skip": "lora_tp_sync"}, "differs in lora_tp_sync"),
    ],
)
def test_ranks_that_are_set_up_differently_reach_one_verdict_without_a_collective(
    odd_one, evidence
):
    layout = Layout(dp=3)

    def work():
        options = odd_one if rank() == 0 else {"guard": "raise"}
        if options is not None:
            mcore_gradfix.apply(**options, average_in_collective=False)
        toy = Toy({"left": Weight(partial)}, layout)
        try:
            toy.backward()  # a rank that has raised would not join the optimizer's collectives
        except GuardError as error:
            return str(error)
        return None

    first, *others = run_ranks(work, 3, timeout=60)
    assert others[0] == others[1]
    guarded = [*others, first] if odd_one else others
    assert all(error.startswith("ranks are set up differently, at step 1") for error in guarded)
    assert odd_one or first is None
    assert re.search(evidence, others[0])


@pytest.mark.parametrize("late", [0, 1], ids=["before its peer's step", "while its peer waits"])
def test_a_rank_that_turns_the_guard_off_leaves_none_waiting(late):
    def work():
        guard(guard_every=1)
        toy = Toy(SOUND)
        toy.train(2)
        if rank() == late:
            fall_behind()
        if rank() == 1:
            mcore_gradfix.revert()
        toy.train(2)
        return mcore_gradfix.guard_report()

    report = run_ranks(work, 2, timeout=60)[0]
    assert report.steps == (1, 2)
    assert [(each.verdict, each.step) for each in report.findings] == [
        ("ranks are set up differently", 3)
    ]


def test_a_slow_rank_is_awaited():
    def work():
        guard("raise")
        toy = Toy(SOUND)
        for slow in (0, 1, 0):
            if rank() == slow:
                fall_behind()
            toy.train()
        return mcore_gradfix.guard_report()

    assert agreed(work) == GuardReport(steps=(1, 2, 3))


def test_a_rank_that_is_too_slow_costs_a_step_and_is_not_blamed(monkeypatch):
    monkeypatch.setattr(agreement, "_PATIENCE_SECONDS", 2 * WAIT)

    def work():
        guard("raise", strict=True)
        toy = Toy(SOUND)
        toy.train()
        if rank() == 1:
            fall_behind(5)
        toy.train()
        agreement._PATIENCE_SECONDS = 20
        toy.train()
        return mcore_gradfix.guard_report()

    assert agreed(work) == GuardReport(steps=(1, 3))


def test_a_rank_that_starts_its_guard_anew_alone_leaves_none_waiting():
    def work():
        guard("raise")
        toy = Toy(SOUND)
        toy.train(3)
        agreement._PATIENCE_SECONDS = WAIT
        if rank() == 1:
            guard("raise")
        toy.train(3)
        return mcore_gradfix.guard_report()

    stayed, restarted = run_ranks(work, 2, timeout=60)
    assert stayed == GuardReport(steps=(1, 2, 3))
    assert (restarted.steps, restarted.findings) == ((), ())
    assert "not all of 2 ranks came" in restarted.unjudged[0].why


def test_ranks_outside_the_model_are_neither_awaited_nor_blamed():
    def work():
        groups = groups_of_two_models()
        if rank() >= 2:
            return None
        guard("raise", strict=True)
        reducer(SOUND, groups)()
        return mcore_gradfix.guard_report()

    assert run_ranks(work, 4, timeout=60)[0].steps == (1,)


def test_a_model_on_part_of_a_job_survives_a_lone_revert_just_before_its_first_step():
    def work():
        groups = groups_of_two_models()
        guard("raise")
        reduce = reducer(SOUND, groups)
        dist.barrier()
        if rank() == 1:
            fall_behind()
            mcore_gradfix.revert()
        reduce()
        return mcore_gradfix.guard_report()

    deserted, _, *others = run_ranks(work, 4, timeout=60)
    assert (deserted.steps, deserted.findings) == ((), ())
    assert "rank 1 has not applied any" in deserted.unjudged[0].why
    assert [each.steps for each in others] == [(1,)] * 2


def test_each_of_two_models_counts_its_own_ranks():
    def work():
        groups = groups_of_two_models()
        guard("raise")
        reduce = reducer(SOUND, groups)
        dist.barrier()
        reduce()
        if rank() >= 2:
            reduce()
            reduce()
        dist.barrier()
        if rank() == 1:
            fall_behind()
            mcore_gradfix.revert()
        if rank() < 2:
            reduce()
        return mcore_gradfix.guard_report()

    deserted, _, *others = run_ranks(work, 4, timeout=60)
    assert [(each.steps, each.findings) for each in others] == [((1, 2, 3), ())] * 2
    assert (deserted.steps, deserted.findings) == ((1,), ())
    assert any("it spans a part of the job" in each.why for each in deserted.unjudged)


def test_a_stage_that_drops_its_sync_patterns_leaves_none_waiting(capfd):
    layout = Layout(pp=2)

    def work():
        mcore_gradfix.apply(only=[], sync={"left.weight": "average"})
        toy = Toy({"left": SOUND["left"]}, layout)
        if rank() == 1:
            fall_behind()
            mcore_gradfix.revert()
        return toy.train()

    assert agreed(work, layout) == [True]
    assert "patterns cannot be checked against other stages" in capfd.readouterr().err
