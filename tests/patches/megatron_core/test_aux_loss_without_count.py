"""Per-token loss with a loss function that returns `(loss, metrics)`."""

import pytest
import torch
from megatron.core.models.gpt import GPTModel

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_step
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.rigs import dsa, gpt, routers
from mcore_gradfix.rigs.mtp import gpt_mtp_job
from mcore_gradfix.rigs.routers import Loss
from mcore_gradfix.rigs.uncounted import TrainerWithoutCount
from tests.guard.gpt import token_losses
from tests.patches.failures import stops_with
from tests.patches.runs import full, one_rank, spot

NAME, SP2 = "aux_loss_without_count", Layout(2, sp=True)
ALL = {"strict": True}
KINDS = ("aux_loss", "seq_aux_loss", "global_aux_loss", "z_loss")
LOSSES = {f"{k}, {padded=}": Loss(k, padded=padded) for k in KINDS for padded in (False, True)}
MTP = {per_token: gpt_mtp_job(per_token) for per_token in (False, True)}


@pytest.mark.parametrize("layout", [Layout(), spot(SP2), Layout(cp=2, dp=2)], ids=str)
def test_each_router_loss_is_its_mean_over_the_micro_batches(layout):
    assert not routers.run_several(layout, ALL, LOSSES, TrainerWithoutCount).wrong


def test_a_job_that_returns_a_count_computes_what_it_did():
    before, after = (routers.run_several(SP2, {"skip": skip}, LOSSES) for skip in (NAME, None))
    assert after.is_identical_to(before)
    assert not after.status[NAME].notes


def without_count(job, layout, reference, **options):
    def step():
        return TrainerWithoutCount(job, layout, reference.weights).step()

    return run_step(step, layout.world_size, reference, {"strict": True, **options}, timeout=60)


def moe_job(per_token):
    def build(layout):
        losses = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}
        config = gpt.gpt_config(
            layout,
            num_layers=2,
            pipeline_dtype=torch.float32,
            calculate_per_token_loss=per_token,
            **gpt.MOE,
            **losses,
        )
        sizes = (config, gpt.te_layer(config), gpt.VOCABULARY, gpt.LENGTH)
        return [GPTModel(*sizes, **stage) for stage in layout.stages()]

    return Job(build, token_losses, micro_batches=4, batch_shape=(2, gpt.LENGTH))


@pytest.mark.parametrize("layout", [Layout(pp=2), full(Layout(2, sp=True, pp=2))], ids=str)
def test_earlier_pipeline_stages_are_right_from_the_first_step(layout):
    reference, job = one_rank(moe_job(per_token=False)), moe_job(per_token=True)
    found = without_count(job, layout, reference)
    assert not (found.wrong or found.comparison.grad_norm.is_off)
    unpatched = without_count(job, layout, reference, skip=NAME)
    assert "decoder.layers.0.mlp.router.weight" in unpatched.wrong


@pytest.mark.full
@pytest.mark.parametrize("layout", [Layout(), Layout(cp=2), Layout(dp=2)], ids=str)
def test_the_mtp_loss_is_its_mean(layout):
    reference = one_rank(MTP[False])
    assert not without_count(MTP[True], layout, reference).wrong
    if layout == Layout():
        assert without_count(MTP[True], layout, reference, skip=NAME).wrong


@pytest.mark.parametrize("layout", [SP2, Layout(dp=2)], ids=str)
def test_the_indexers_loss_is_its_mean(layout):
    assert not without_count(dsa.dsa_job(per_token=True), layout, dsa.in_one_call()).wrong


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2", "mcore-0.21.0")
def test_a_trainer_that_sets_the_routers_scale_itself_is_left_alone():
    """As NeMo-RL does."""

    class OwnScale(TrainerWithoutCount):
        def step(self):
            self.model.config.moe_grad_scale_func = lambda: torch.tensor(1 / 128)
            return super().step()

    assert not routers.run_several(SP2, ALL, {"aux_loss": Loss("aux_loss")}, OwnScale).wrong


def test_a_main_loss_that_is_summed_over_ranks_is_pointed_out():
    found = routers.run(Layout(dp=2), ALL, "aux_loss", counted=False)
    assert any("summed over the 2 DP x CP ranks" in note for note in found.status[NAME].notes)


def test_a_count_for_only_some_batches_stops_a_pipeline_and_no_other_job():
    class Wavering(TrainerWithoutCount):
        calls = 0

        def _forward(self, *args):
            self.calls += 1
            return (TrainerWithoutCount if self.calls % 2 else Trainer)._forward(self, *args)

    def train(layout):
        job = moe_job(per_token=True)
        whole = one_rank(job)

        return run_step(lambda: Wavering(job, layout, whole.weights).step(), 2, whole, {}, idle=10)

    assert not train(Layout(dp=2)).status[NAME].warnings
    with stops_with(NAME, "for only some batches"):
        train(Layout(pp=2))
