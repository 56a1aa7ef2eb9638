"""The average that a patch asks for travels in Megatron's sum, where that gives the same."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mcore_gradfix
from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync, sync_of
from mcore_gradfix.harness.layout import Layout

from .toy import AVERAGE, SUM, TP2, Toy, Weight, agreed, partial, spot


def reduced(layout, dtype, tags):
    """The averages that travel, and the gradients. Partial ones tell an average from none."""
    mcore_gradfix.revert()
    mcore_gradfix.apply(guard="warn", skip="average_in_collective")
    weights = {"summed": Weight(partial, SUM), "averaged": Weight(partial, tags)}
    toy = Toy(weights, layout, dtype, optimizer={"loss_scale": 1.0})
    if not tags:
        set_sync(toy.model["averaged"], Sync.AVERAGE)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        toy.backward()
    assert sync_of(toy.model["averaged"], True) is Sync.AVERAGE
    averages = [call.kwargs.get("op") is dist.ReduceOp.AVG for call in all_reduce.call_args_list]
    found = [str(each.verdict) for each in mcore_gradfix.guard_report().findings]
    return sum(averages), [toy.model[name].main_grad.tolist() for name in weights], found


@pytest.mark.parametrize(
    ("layout", "dtype", "averages"),
    [
        spot(TP2, torch.float32, 0),
        (TP2, torch.bfloat16, 0),
        (TP2, torch.float16, 1),
        (Layout(tp=2), torch.float32, 1),
    ],
    ids=["fp32", "bf16", "fp16", "no SP"],
)
def test_it_gives_the_bits_of_megatrons_own_average(layout, dtype, averages):
    def both():
        (ours, *found), (theirs, *expected) = (reduced(layout, dtype, t) for t in ({}, AVERAGE))
        assert found == expected
        return ours, theirs

    assert agreed(both, layout) == (averages, 1)
