"""The guard under `Trainer`."""

import pytest
from transformers import Trainer, TrainerCallback

from mcore_gradfix import guard_report
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs.trainer.jobs import job_of
from mcore_gradfix.rigs.trainer.step import take_step, whole_batch

TP2, DP2 = Layout(2), Layout(dp=2)


def report_of(job, layout, **patches):
    (reference,) = run_patched(lambda: whole_batch(job), 1, {"guard": "raise"})

    def work():
        take_step(job, layout, reference.weights)
        return guard_report()

    return run_patched(work, layout.world_size, {"guard": "warn", **patches})[0]


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("llama", DP2), ("qwen3", TP2), pytest.param("glm4_moe", TP2, marks=pytest.mark.full)],
)
def test_a_patched_job_passes(model_type, layout):
    report = report_of(job_of(model_type), layout)
    assert (report.steps, report.findings) == ((1,), ())


@pytest.mark.stack("trainer-5.27.1")
def test_it_finds_the_sum_of_what_has_accumulated():
    (finding,) = report_of(job_of("qwen3"), TP2, skip="tp_accumulated_sum").findings
    assert finding.verdict.name == "MICRO_BATCHES"
    assert {name.split(".")[-2] for name in finding.parameters} == {"q_norm", "k_norm"}


def test_it_finds_a_lost_micro_batch():
    class Drops(TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            model.lm_head.zero_grad()

    job = job_of(
        "llama", trainer=lambda callbacks, **k: Trainer(callbacks=[*callbacks, Drops()], **k)
    )
    (finding,) = report_of(job, DP2).findings
    assert (finding.verdict.name, finding.parameters) == ("MICRO_BATCHES", ("lm_head.weight",))


def test_it_finds_a_wrong_norm():
    def halving(**fields):
        trainer = Trainer(**fields)
        clip = trainer.accelerator.clip_grad_norm_
        trainer.accelerator.clip_grad_norm_ = lambda *given: clip(*given) / 2
        return trainer

    (finding,) = report_of(job_of("llama", trainer=halving), DP2).findings
    assert "0.50" in str(finding)
