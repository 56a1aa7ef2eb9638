"""The guard offers a sum only where it is right, and does not fall silent under a wrong one."""

import pytest
import torch

import mcore_gradfix
from mcore_gradfix.harness.jobs import unpatched_reference
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from mcore_gradfix.rigs.gpt import mla_job
from stacks import BASE

from .toy import (
    AVERAGE,
    SUM,
    Toy,
    Weight,
    agreed,
    complete,
    guard,
    partial,
    report_of,
    unjudged,
    verdicts,
    zeros,
)


def with_a_part(share):
    """As in a vision tower, which one path gives its whole gradient and another only a part."""
    return lambda *given: complete(*given) + share * partial(*given)


def partial_in_some_rows(shape, name, step):
    """As in MLA without SP, where only the rotary key's rows are partial."""
    rows = torch.arange(shape[0])[:, None] >= shape[0] * 3 // 4
    return torch.where(rows, partial(shape, name, step), complete(shape, name, step))


MIXED = {"small": with_a_part(0.1), "large": with_a_part(0.5), "rows": partial_in_some_rows}
MLA = mla_job()


@pytest.mark.parametrize(
    ("weight", "verdict"),
    [
        ({}, "never reduced"),
        ({"tags": AVERAGE}, "divided by TP"),
        ({"values": zeros}, "neither reduced nor tagged as a shard"),
    ],
    ids=["unreduced", "averaged", "untagged"],
)
def test_only_a_gradient_that_is_all_parts_is_offered_a_sum(weight, verdict):
    gradients = {**MIXED, "parts": partial}
    report = report_of({name: Weight(each, **weight) for name, each in gradients.items()})
    assert verdicts(report) == dict.fromkeys(gradients, verdict)
    for finding in report.findings:
        is_all_parts = finding.parameters == ("parts.weight",)
        assert ("'sum'" in finding.remedy) == is_all_parts
        assert ("no tag may mend it" in finding.remedy) != is_all_parts
    assert len(report.findings) == 2


def test_a_sum_of_what_is_partly_complete_is_found_and_is_offered_no_average():
    (finding,) = report_of({"rows": Weight(partial_in_some_rows, SUM)}).findings
    assert finding.verdict == "counted TP times"
    assert "no tag may mend it" in finding.remedy


def test_a_sum_that_the_user_asked_for_does_not_silence_the_guard():
    def work():
        guard(sync={"*": "sum"})
        Toy({name: Weight(each) for name, each in {**MIXED, "parts": partial}.items()}).train()
        return mcore_gradfix.guard_report()

    report = agreed(work)
    assert verdicts(report) == {"rows": "counted TP times"}
    assert unjudged(report, "summed as sync asks") == {"small", "large"}


@pytest.mark.stack(BASE)
@pytest.mark.parametrize(
    "sync", [None, {"*.linear_kv_down_proj.weight": "sum"}], ids=["as built", "summed"]
)
def test_mla_without_sp_is_offered_no_sum_and_is_reported_under_one(sync):
    """Its rotary key gets a partial gradient. Larger queries give that key a larger share."""

    def work():
        mcore_gradfix.apply(guard="warn", sync=sync, skip="mla_rotary_key_sum")
        trainer = Trainer(MLA, Layout(2), weights)
        for layer in trainer.model.decoder.layers:
            layer.self_attention.linear_q_up_proj.weight.data.mul_(8)
        trainer.step()
        return mcore_gradfix.guard_report().findings

    weights = unpatched_reference(MLA).weights
    findings = agreed(work)
    assert any("linear_kv_down_proj" in name for each in findings for name in each.parameters)
    assert all("no tag may mend it" in each.remedy for each in findings)
