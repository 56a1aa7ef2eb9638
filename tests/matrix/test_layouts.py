"""Every kind of model on every layout, with all the default patches, against one rank.

Each case takes three steps, with the plain optimizer or the distributed one, under
the guard, which must find nothing.
"""

import dataclasses
import functools
import itertools

import pytest

import mcore_gradfix
from mcore_gradfix.compare.comparison import compare, drifted
from mcore_gradfix.harness.jobs import present_weights, run_on_one_rank
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.models import MODELS

# Between them: dense layers and experts, gated delta net, both tunings, DP and EP.
SPOT = {
    "tied, full, TP=2 DP=2",
    "MLA, LoRA, TP=2+SP EP=2",
    "PLE, full, TP=2+SP",
}


def cases(on_spot=(), elsewhere=()):
    """With the first marks for the few cases that stand for all, and the second for the others."""
    for (name, model), lora, tp in itertools.product(MODELS.items(), [False, True], [2, 4]):
        if model.has_experts:
            sizes = itertools.product([1, 2], [1] if lora else [1, 2])  # LoRA refuses ETP
            layouts = [
                Layout(tp, True, ep, dp=max(1, ep * etp // tp), etp=etp) for ep, etp in sizes
            ]
        else:
            layouts = [Layout(tp, sp=True), Layout(tp, dp=4 // tp)]
        for layout in layouts:
            title = f"{name}, {'LoRA' if lora else 'full'}, {layout}"
            marks = on_spot if title in SPOT else elsewhere
            yield pytest.param(name, lora, layout, id=title, marks=marks)


assert {case.id for case in cases()} > SPOT


@functools.cache
def job_and_reference(model, lora):
    job = MODELS[model].job(lora)
    return job, run_on_one_rank(job, {"strict": True})  # seq_aux_loss is wrong on one rank too


def assert_judged_sound(report):
    """Only what gets no gradient may be left: an indexer without its loss, or an idle expert."""
    assert (report.steps, report.findings) == ((1, 2, 3), ())
    for each in report.unjudged:
        assert each.parameters, each
        assert "was zero" in each.why, each
        assert all(".indexer." in name or ".experts." in name for name in each.parameters), each


def with_each_optimizer():
    """`make test` has a few layouts of each model, and its optimizers and tunings take turns.

    TP=4 costs twice as much, so it is left to `make matrix`.
    """
    for case in cases(on_spot=pytest.mark.spot):
        model, lora, layout = case.values
        turn = layout.sp + layout.ep + [*MODELS].index(model)
        sits_out = not case.marks and (layout.tp == 4 or turn // 2 % 2 != lora)
        turn += lora
        for distributed, name in enumerate(("plain", "distributed")):
            marks = case.marks if turn % 2 == distributed and not sits_out else pytest.mark.full
            yield pytest.param(
                *case.values, bool(distributed), id=f"{case.id}, {name}", marks=marks
            )


@pytest.mark.parametrize(("model", "lora", "layout", "distributed"), list(with_each_optimizer()))
def test_gradients_norm_and_replicas(model, lora, layout, distributed):
    job, reference = job_and_reference(model, lora)
    job = dataclasses.replace(job, distributed_optimizer=distributed)

    def three_steps():
        trainer = Trainer(job, layout, reference.weights)
        first = trainer.step()
        # Later steps only let replicas drift apart, for which one micro-batch each is enough.
        trainer.job = dataclasses.replace(job, micro_batches=layout.dp)
        trainer.step()
        trainer.step()
        assert_judged_sound(mcore_gradfix.guard_report())
        return first, present_weights(trainer)

    ranks = run_patched(three_steps, layout.world_size, {"strict": True, "guard": "raise"})
    steps, weights = zip(*ranks, strict=True)
    found = compare(steps, reference)
    assert not found.loss.is_off
    assert not found.wrong_grads
    assert not found.grad_norm.is_off
    assert not drifted(weights, reference.weights)
