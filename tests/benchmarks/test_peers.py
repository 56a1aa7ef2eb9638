"""The adapters of the comparison with peers can raise an alarm, and can stay quiet."""

import pytest
import torch

from benchmarks.peers import show
from benchmarks.peers.cases import KNOWN_TO_THE_FIRST_TOOLS, SILENT
from benchmarks.peers.guard_alone import under_the_guard
from benchmarks.peers.replicas import differing_replicas, hashes_differ
from benchmarks.record.monitor import apart
from mcore_gradfix.check import Layout
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.diff.tolerance import TOLERANCES
from mcore_gradfix.rigs.catalogue import first_case


@pytest.mark.parametrize("layout", [Layout(dp=2), Layout(tp=2)], ids=str)
def test_a_flipped_bit_is_seen_on_the_axes_that_each_peer_compares(layout):
    whole = {"shard": torch.empty(4 * layout.tp), "replica": torch.empty(4)}

    def work():
        layout.initialize()
        model, rank = torch.nn.Module(), torch.distributed.get_rank()
        model.shard = torch.nn.Parameter(torch.full((4,), 1.0 + rank % layout.tp))
        model.replica = torch.nn.Parameter(torch.ones(4))
        before = hashes_differ([model]), differing_replicas([model], whole)
        model.replica.data[2] *= (-1) ** rank
        return before, (hashes_differ([model]), differing_replicas([model], whole))

    assert run_ranks(work, 2) == [((False, set()), (layout.dp > 1, {"replica"}))] * 2


def test_a_real_fault_raises_an_alarm_that_its_patch_ends():
    case = first_case("gdn_tp_average")
    assert under_the_guard(case, is_on=False) == {"guard": ["counted TP times"]}
    assert under_the_guard(case, is_on=True) == {"guard": []}
    assert under_the_guard(first_case("strided_reduce"), is_on=False) == {}


def test_statistics_of_shards_are_put_together_however_many_copies_there_are():
    def row(x):
        return {"norm": x.norm(), "mean": x.mean(), "min": x.min(), "max": x.max(), "size": len(x)}

    whole, allowed = torch.arange(8.0), TOLERANCES["fp32"]
    for factor, found in ((1, []), (2, ["weight"])):
        shards = [row(factor * each) for each in whole.chunk(2)]
        assert apart({"weight": row(whole)}, {"weight": 2 * shards}, allowed) == found


def test_silent_faults_are_measured_and_none_of_our_tools_gave_a_false_alarm():
    rows = show.saved()
    assert {row.case for row in rows} <= {*SILENT}
    assert {row.case.patch for row in rows} >= KNOWN_TO_THE_FIRST_TOOLS
    alarmed = [r.case.name for r in rows if any(map(r.sound.get, ("guard", "check", "diff")))]
    assert not alarmed
