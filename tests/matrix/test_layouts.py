"""Every kind of model on every layout, with all the default patches, against one rank.

Each case takes three steps with the plain optimizer and three with the distributed one, under
the guard, which must find nothing.
"""

import dataclasses
import functools
import itertools

import pytest

import mcore_gradfix
from mcore_gradfix.compare.comparison import compare, drifted
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.jobs import present_weights
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from rigs.tiny import tiny_config

AUXILIARY = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}
DENSE = {
    "dense": ("qwen3", {}, {}),
    "tied": ("qwen3", {"tie_word_embeddings": True}, {}),
    "MTP": ("qwen3", {}, {"mtp_num_layers": 1}),
    "gated delta net": ("qwen3_5", {}, {}),
}
# Megatron refuses to train these at TP > 1 without SP.
MOE = {
    "MoE": ("qwen3_moe", {}, AUXILIARY),
    "shared expert": ("qwen3_next", {}, AUXILIARY),
    "MLA": ("deepseek_v3", {}, AUXILIARY),
    "PLE": ("qwen4_exp", {}, AUXILIARY),
}


def cases():
    for model, lora, tp in itertools.product([*DENSE, *MOE], [False, True], [2, 4]):
        if model in DENSE:
            layouts = [Layout(tp, sp=True), Layout(tp, dp=4 // tp)]
        else:
            sizes = itertools.product([1, 2], [1] if lora else [1, 2])  # LoRA refuses ETP
            layouts = [
                Layout(tp, True, ep, dp=max(1, ep * etp // tp), etp=etp) for ep, etp in sizes
            ]
        for layout in layouts:
            name = f"{model}, {'LoRA' if lora else 'full'}, {layout}"
            marks = [pytest.mark.tp4] if tp == 4 else []
            yield pytest.param(model, lora, layout, id=name, marks=marks)


@functools.cache
def job_and_reference(model, lora):
    model_type, hf_changes, overrides = (DENSE | MOE)[model]
    job = language_model_job(tiny_config(model_type, **hf_changes), lora, **overrides)

    def work():
        mcore_gradfix.apply(strict=True)  # seq_aux_loss is wrong on one rank too
        return Trainer(job, Layout(), None).step()

    return job, run_ranks(work, 1)[0]


def assert_judged_sound(report):
    """Only what gets no gradient may be left: an indexer without its loss, or an idle expert."""
    assert (report.steps, report.findings) == ((1, 2, 3), ())
    for each in report.unjudged:
        assert each.parameters, each
        assert "was zero" in each.why, each
        assert all(".indexer." in name or ".experts." in name for name in each.parameters), each


@pytest.mark.parametrize(("model", "lora", "layout"), list(cases()))
def test_gradients_norm_and_replicas(model, lora, layout):
    job, reference = job_and_reference(model, lora)

    def three_steps(distributed):
        trainer = Trainer(
            dataclasses.replace(job, distributed_optimizer=distributed), layout, reference.weights
        )
        first = trainer.step()
        # Later steps only let replicas drift apart, for which one micro-batch each is enough.
        trainer.job = dataclasses.replace(trainer.job, micro_batches=layout.dp)
        trainer.step()
        trainer.step()
        return first, present_weights(trainer)

    def work():
        mcore_gradfix.apply(strict=True, guard="raise")
        results = three_steps(False), three_steps(True)
        assert_judged_sound(mcore_gradfix.guard_report())
        return results

    for ranks in zip(*run_ranks(work, layout.world_size), strict=True):
        steps, weights = zip(*ranks, strict=True)
        found = compare(steps, reference)
        assert not found.loss.is_off
        assert not found.wrong_grads
        assert not found.grad_norm.is_off
        assert not drifted(weights, reference.weights)
