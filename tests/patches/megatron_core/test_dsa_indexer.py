"""Megatron's real sparse attention under its schedule, against one call on the whole batch."""

from unittest import mock

import pytest
from megatron.core.transformer.experimental_attention_variant import dsa

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_step
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.dsa import BATCH, LENGTH, dsa_job, in_one_call, run
from stacks import BASE
from tests.patches.failures import stops_with
from tests.patches.ratios import all_scaled_by
from tests.support import older_than


@pytest.mark.parametrize(
    ("layout", "per_token", "factor"),
    [
        (Layout(), False, 2),
        (Layout(dp=2), True, 2 / (LENGTH * BATCH)),
    ],
    ids=["two micro-batches", "per-token loss"],
)
def test_the_indexers_gradient(layout, per_token, factor):
    before = run(layout, None, per_token)
    assert all_scaled_by(before, factor if older_than("megatron-core", "0.19") else 1)
    assert not run(layout, {"strict": True}, per_token).wrong


@pytest.mark.spot
def test_it_is_active_on_every_release_since_adapters_need_it_on_all():
    assert run_ranks(lambda: mcore_gradfix.apply()["dsa_indexer"].state, 1) == ["active"]


@pytest.mark.stack(BASE)
def test_a_packed_batch_of_mindspeed_is_weighted_by_its_tokens_and_not_its_heads_too():
    """There the query, and the output that the loss hangs on, are `[tokens, heads, width]`."""
    reference, forward = in_one_call(), dsa.DSAttention.forward

    def packed_forward(layer, query, *args, **kwargs):
        apply = dsa.DSAIndexerLossAutoScaler.apply

        def attach_packed(output, loss):
            return apply(output.view(query.shape), loss).view(output.shape)

        with mock.patch.object(dsa.DSAIndexerLossAutoScaler, "apply", attach_packed):
            return forward(layer, query.unflatten(0, (LENGTH, -1)), *args, **kwargs)

    def step():
        dsa.DSAttention.forward = packed_forward
        mcore_gradfix.apply(strict=True)
        trainer = Trainer(dsa_job(per_token=True), Layout(), reference.weights)
        layer = trainer.model.attention
        vars(trainer.model)["attention"] = lambda q, *a, **k: layer(q.flatten(0, 1), *a, **k)
        return trainer.step()

    assert not run_step(step, 1, reference, None).wrong


def test_a_schedule_that_never_sets_the_scale_stops_a_job_that_accumulates():
    """As MindSpeed's DualPipeV and forward-backward overlap, which call the loss by themselves."""
    weights = in_one_call().weights

    def train(micro_batches):
        mcore_gradfix.apply()
        trainer = Trainer(dsa_job(per_token=False), Layout(), weights)
        for _ in range(micro_batches):
            trainer.ddp(slice(2)).sum().backward()
        trainer.model.config.finalize_model_grads_func(trainer.ddps)
        return mcore_gradfix.status()["dsa_indexer"].state

    assert run_ranks(lambda: train(1), 1) == ["active"]
    with stops_with("dsa_indexer", "DualPipeV"):
        run_ranks(lambda: train(2), 1)
