"""The adapters of the comparison with peers can raise an alarm, and can stay quiet."""

import dataclasses

import pytest
import torch

from benchmarks.peers import in_job, jobs
from benchmarks.peers.cases import DP, Case, Setup
from benchmarks.peers.offline import run_check
from benchmarks.peers.replicas import differing_replicas, hashes_differ
from mcore_gradfix.check import Layout
from mcore_gradfix.cpu import run_ranks

DENSE = Setup("Qwen3", "dense", DP)
DRIFTING = Case(
    Setup("Qwen3.5", "gated delta net", Layout(tp=2)), "never reduced", ("gdn_out_norm_sum",)
)


def alarms(case):
    return {tool: found.alarms for tool, found in in_job.train(case).outcomes.items()}


@pytest.mark.parametrize("layout", [DP, Layout(tp=2)], ids=str)
def test_a_flipped_bit_is_seen_on_the_axes_that_each_peer_compares(layout):
    whole = {"shard": torch.empty(4 * layout.tp), "replica": torch.empty(4)}

    def work():
        layout.initialize()
        model = torch.nn.Module()
        model.shard = torch.nn.Parameter(
            torch.full((4,), 1.0 + torch.distributed.get_rank() % layout.tp)
        )
        model.replica = torch.nn.Parameter(torch.ones(4))
        before = hashes_differ([model]), differing_replicas([model], whole)
        jobs.flip_a_bit(model)
        return before, (hashes_differ([model]), differing_replicas([model], whole))

    assert run_ranks(work, 2) == [((False, set()), (layout.dp > 1, {"replica"}))] * 2


def test_a_real_fault_raises_alarms_that_its_patch_ends():
    found = alarms(DRIFTING)
    assert found["guard"] == ["never reduced"]
    assert [name.rpartition("attention.")[2] for name in found["replica comparison"]] == [
        "out_norm.weight"
    ]
    assert run_check(DRIFTING).alarms
    assert not any(alarms(Case(DRIFTING.setup)).values())


def test_a_patch_that_is_off_is_no_alarm_by_itself():
    case = dataclasses.replace(DRIFTING, setup=DENSE, fault=None)
    assert not any(alarms(case).values())
    assert not run_check(case).alarms


@pytest.mark.parametrize("case", [Case(DENSE, "absent"), Case(DENSE, flips_a_bit=True)])
def test_a_case_that_is_not_what_it_says_ends_the_run(case):
    with pytest.raises(RuntimeError, match="against one rank"):
        in_job.train(case)
