"""On a device, the patch decides from shapes alone whether a batch may be padded."""

import pytest
from mcore_gradfix.patches.mcore_bridge import moe_packed_padding as patch

from benchmarks.generated.megatron import MegatronJob
from mcore_gradfix import status
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.models import MODELS
from mcore_gradfix.rigs.swift_batches import padded_job
from tests.patches.runs import patched

CP2 = Layout(cp=2)


@pytest.mark.full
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


def packed_under(balancing, layout, **more):
    """With this seed, replicas differ in whether their micro-batches have padding."""
    config = {"moe_router_load_balancing_type": balancing, **more}
    return MegatronJob(1, "MoE", False, layout, True, (), (*config.items(),), (2 * layout.dp,))


@pytest.mark.spot
def test_replicas_with_and_without_padding_agree_on_the_global_loss():
    assert not packed_under("global_aux_loss", Layout(2, sp=True, dp=2)).run({}).off


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")
def test_quantile_balancing_refuses_a_mask_and_its_z_loss_needs_one():
    job = packed_under("quantile_balancing", CP2, moe_aux_loss_coeff=0.0)

    def work():
        steps, *_ = job.train(CP2, None)
        return steps[0].grad_norm > 0, bool(status()["moe_packed_padding"].notes)

    assert run_patched(work, 2, {}) == [(True, True)] * 2
