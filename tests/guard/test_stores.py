"""Whatever torch's store does, a sound job trains on and is not accused."""

import os

import pytest
import torch.distributed as dist

import mcore_gradfix
from mcore_gradfix import GuardReport
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.patching import agreement
from tests.patching.stores import Failing

from .toy import FAULTS, FAULTY, SOUND, TP2, Toy, agreed, rank, verdicts


def use_store(layout, make):
    """Only after the groups are made, which needs a store that works."""
    layout.initialize()
    c10d = dist.distributed_c10d
    store = make(c10d._get_default_store())
    c10d._get_default_store = lambda: store


def test_the_store_of_torch_npu_run_serves_the_default_patches_and_the_guard():
    def work():
        use_store(TP2, lambda real: Failing(real, {"check", "get", "wait"}))
        mcore_gradfix.apply(strict=True, guard="warn")
        Toy(FAULTY).train()
        return verdicts(mcore_gradfix.guard_report())

    assert agreed(work) == FAULTS


@pytest.mark.parametrize(
    ("methods", "error"),
    [
        (None, dist.DistNetworkError),
        ({"set"}, OSError),
        ({"add"}, RuntimeError),
        ({"compare_set"}, NotImplementedError),
    ],
    ids=["every request", "set", "add", "compare_set"],
)
def test_a_store_that_fails_ends_no_job_however_strict(methods, error, capfd):
    layout = Layout(tp=2, sp=True, pp=2)

    def work():
        use_store(layout, lambda real: Failing(real, methods, error=error))
        mcore_gradfix.apply(strict=True, guard="raise", sync={"left.weight": "average"})
        updated = (toy := Toy(SOUND, layout)).train(2)
        report = mcore_gradfix.guard_report()
        mcore_gradfix.revert()
        return updated + toy.train(), report.findings, len(report.unjudged)

    assert agreed(work, layout) == ([True] * 3, (), 1)
    assert "not judging this model, since torch's store failed" in capfd.readouterr().err


def test_a_store_that_one_rank_loses_mid_run_ends_no_job():
    def work():
        mcore_gradfix.apply(strict=True, guard="raise", guard_every=1)
        (toy := Toy(SOUND)).train()
        agreement._WAIT_SECONDS = agreement._PATIENCE_SECONDS = 0.3
        if rank() == 1:
            dist.distributed_c10d._get_default_store = lambda: Failing(None)
        toy.train(4)
        return mcore_gradfix.guard_report().steps, mcore_gradfix.guard_report().findings

    assert agreed(work) == ((1,), ())


def test_nodes_that_have_restarted_a_different_number_of_times_are_alike():
    def work():
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank())
        mcore_gradfix.apply(strict=True, guard="raise")
        Toy(SOUND).train(2)
        return mcore_gradfix.guard_report()

    assert agreed(work) == GuardReport(steps=(1, 2))
