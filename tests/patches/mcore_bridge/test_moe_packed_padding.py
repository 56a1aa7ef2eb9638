"""On a device, the patch decides from shapes alone whether a batch may be padded."""

import pytest
from mcore_gradfix.patches.mcore_bridge import moe_packed_padding as patch

from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.models import MODELS
from mcore_gradfix.rigs.swift_batches import padded_job
from tests.patches.runs import patched

CP2 = Layout(cp=2)


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        (padded_job, Layout(tp=2, sp=True)),
        (lambda: MODELS["MoE"].job(batches=Batches(128, True, CP2)), CP2),
    ],
    ids=["padded for SP", "no padding under CP"],
)
def test_the_gradients_are_one_ranks(job, layout, monkeypatch):
    monkeypatch.setattr(patch, "_may_be_padded", patch._shapes_allow_padding)
    run = patched(job(), layout)
    assert run.status["moe_packed_padding"].notes
    assert not run.wrong
