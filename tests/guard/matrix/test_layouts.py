"""The guard on every case of the layout matrix: with the faults, and in bf16 without them.

What it should name is never written down here. It comes from a one-rank run and from the patches.
"""

import dataclasses
import re

import pytest

import mcore_gradfix
from mcore_gradfix import Verdict
from mcore_gradfix.compare.comparison import compare
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.models import MODELS
from tests.matrix.test_layouts import assert_judged_sound, cases, job_and_reference

# The others mend losses, and so what every rank computes alike, which the guard cannot see.
SYNC_PATCHES = (
    *("ple_tp_average", "lora_tp_sync", "gdn_tp_average", "gdn_out_norm_sum"),
    *("expert_dp_group", "grad_norm_shards"),
)
NORM = {Verdict.NORM_OVERCOUNTS: False, Verdict.NORM_UNDERCOUNTS: True}
BF16_WITH_DROPOUT = {"bf16": True, "hidden_dropout": 0.1, "attention_dropout": 0.1}


def name_the_faults(job, layout, weights):
    """The step, the report, and the parameters whose norm tag the patch then has to change."""
    mcore_gradfix.apply(skip=SYNC_PATCHES, guard="warn")
    trainer = Trainer(job, layout, weights)
    step, report = trainer.step(), mcore_gradfix.guard_report()

    def tags():
        named = trainer.model.named_parameters()
        return {name: getattr(p, "tensor_model_parallel", False) for name, p in named}

    before = tags()
    mcore_gradfix.apply(only="grad_norm_shards")
    return step, report, {name: tag for name, tag in tags().items() if tag != before[name]}


def train_in_bf16(job, layout, weights):
    """Adapters start as a real job's do: `lora_B` is zero, and shards may share a seed."""
    fresh = {}

    def build(layout):
        chunks = job.build(layout)
        named = chunks[0].named_parameters()
        fresh.update({p: p.detach().clone() for name, p in named if ".lora_" in name})
        return chunks

    mcore_gradfix.apply(strict=True, guard="raise")
    changes = {"micro_batches": layout.dp, "distributed_optimizer": layout.dp > 1}
    trainer = Trainer(dataclasses.replace(job, build=build, **changes), layout, weights)
    for parameter, values in fresh.items():
        parameter.data.copy_(values)
    trainer.optimizer.reload_model_params()
    for _ in range(3):
        trainer.step()
    assert_judged_sound(mcore_gradfix.guard_report())


def without_expert_numbers(names):
    """The guard names an expert by its number on its rank."""
    return {re.sub(r"(?<=weight)\d+$|(?<=local_experts\.)\d+", "", name) for name in names}


@pytest.mark.parametrize(("model", "lora", "layout"), list(cases(elsewhere=pytest.mark.full)))
def test_every_fault_is_named_and_a_patched_bf16_job_is_found_sound(model, lora, layout):
    job, reference = job_and_reference(model, lora)
    in_bf16 = MODELS[model].job(lora, **BF16_WITH_DROPOUT)

    def work():
        train_in_bf16(in_bf16, layout, reference.weights)
        return name_the_faults(job, layout, reference.weights)

    steps, reports, retagged = zip(*run_ranks(work, layout.world_size), strict=True)
    (report,) = set(reports)
    found = compare(steps, reference)
    named = {verdict: set() for verdict in Verdict}
    for finding in report.findings:
        named[finding.verdict] |= without_expert_numbers(finding.parameters)

    multiples = {name for name, each in found.wrong_grads.items() if each.is_a_multiple}
    parts = without_expert_numbers(found.wrong_grads.keys() - multiples)
    # An expert that one rank alone has sent tokens to is at zero times its gradient on the others.
    assert named.pop(Verdict.COUNTED_TP_TIMES) == {n for n in multiples if ".experts." not in n}
    assert named.pop(Verdict.NEVER_REDUCED) == parts

    # Experts that are never reduced are replicas now, and will be shards once that is mended.
    unsettled = {name for name in parts if ".experts." in name}
    for verdict, right_tag in NORM.items():
        mistagged = (name for name, tag in retagged[0].items() if tag == right_tag)
        assert named.pop(verdict) - unsettled == without_expert_numbers(mistagged) - unsettled
    assert not any(named.values())
    assert report.findings or not found.grad_norm.is_off
