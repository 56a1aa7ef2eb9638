"""The Python entry, and each diagnosis on a fault that was planted for it."""

import functools

import pytest
import torch

from mcore_gradfix.check import CheckError, Layout, check_builder
from tests.support import run_python

from .builders import VOCABULARY, gpt, with_norm, without_sp
from .inputs import parametrize, row

SP2 = Layout(tp=2, sp=True)
check = functools.partial(check_builder, vocab_size=VOCABULARY)


def tag(**tags):
    return lambda norm: vars(norm.weight).update(tags)


def gradient(change):
    return lambda norm: norm.weight.register_hook(change)


def output(change):
    return lambda norm: norm.register_forward_hook(lambda _, __, result: change(result))


@parametrize(
    ("plant", "layout", "diagnosis"),
    partial=(tag(sequence_parallel=False), SP2, "never reduced across TP"),
    averaged=(tag(average_gradients_across_tp_domain=True), SP2, "divided by TP"),
    doubled=(gradient(lambda grad: 2 * grad), SP2, "counted TP times"),
    scaled=(gradient(lambda grad: 1.001 * grad), Layout(dp=2), "scaled wrongly"),
    reversed=(gradient(lambda grad: grad.flip(0)), Layout(dp=2), "part of it is wrong"),
    dropped=(gradient(torch.zeros_like), Layout(cp=2), "no gradient arrives"),
    nan=(gradient(lambda grad: grad / 0), SP2, "not finite"),
    frozen=(lambda norm: norm.weight.requires_grad_(False), SP2, "trained on one rank only"),
)
def test_a_planted_fault_is_named_and_stands_out(plant, layout, diagnosis):
    report = check(with_norm(plant), layout)
    wrong = {found.name: found.patched.diagnosis for found in report.wrong_rows("patched")}
    wrong.pop("gradient norm", None)
    assert wrong == {"final_layernorm.weight": diagnosis}
    agree = row(report, "final_layernorm.weight").patched.replicas_agree
    assert agree == (diagnosis not in ("never reduced across TP", "not finite"))
    assert not report
    with pytest.raises(AssertionError, match=r"(?s)NO PATCH.*final_layernorm.weight on rank"):
        report.assert_ok()


def test_a_different_forward_pass_is_not_blamed_on_a_reduction():
    report = check(with_norm(output(lambda hidden: 1.5 * hidden)), SP2)
    assert {r.patched.diagnosis for r in (report.loss, *report.gradients)} == {"forward differs"}


def test_a_wrong_norm_is_seen_even_in_bf16():
    report = check(with_norm(tag(tensor_model_parallel=True), bf16=True), SP2)
    assert [found.name for found in report.wrong_rows("patched")] == ["gradient norm"]
    assert report.grad_norm.patched.diagnosis == "counts replicas again"


def test_the_bf16_tolerance_follows_the_rounding_and_sees_a_tenth():
    report = check(with_norm(gradient(lambda grad: 1.1 * grad), bf16=True), SP2)
    assert {r.name for r in report.gradients if not r.patched.ok} == {"final_layernorm.weight"}
    assert min(r.patched.tolerance for r in report.gradients) > torch.finfo(torch.bfloat16).eps


def test_a_sound_model_passes_on_virtual_stages_with_tied_embeddings():
    report = check(functools.partial(gpt, stages=True), Layout(tp=2, sp=True, pp=2, vpp=2))
    report.assert_ok()
    assert row(report, "linear_qkv.weight").tensors == 4
    assert row(report, "word_embeddings.weight").patched.replicas_agree


def test_tied_embeddings_that_are_not_reduced_across_stages():
    def build(layout):
        (chunk,) = gpt(layout, stages=True)
        if layout.pp > 1:
            weight = chunk.shared_embedding_or_output_weight()
            weight.register_hook(lambda grad: grad * chunk.pre_process)
        return chunk

    wrong = check(build, Layout(pp=2)).wrong_rows("patched")
    assert [found.name for found in wrong] == ["gradient norm", "embedding.word_embeddings.weight"]


def test_a_mean_loss_under_cp_differs_and_the_report_says_why():
    report = check(functools.partial(gpt, calculate_per_token_loss=False), Layout(cp=2))
    assert not report.ok
    assert "calculate_per_token_loss" in report.warnings[0]


def test_a_sync_rule_can_be_tried_before_the_job():
    build = with_norm(tag(sequence_parallel=False))
    report = check(build, SP2, patches={"sync": {"*final_layernorm.weight": "sum"}})
    assert report.ok and report.wrong_rows("unpatched")


@parametrize(
    ("build", "cause"),
    dropout=(functools.partial(gpt, attention_dropout=0.01), "Turn dropout"),
    ignored_axis=(without_sp, "its config has sequence_parallel=False"),
    crash=(lambda layout: 1 / 0, "on one rank failed: ZeroDivisionError"),
)
def test_a_builder_that_cannot_be_judged_never_passes(build, cause):
    with pytest.raises(CheckError, match=cause):
        check(build, SP2)


def test_a_process_without_the_cpu_stack_is_left_as_it_was():
    run_python(
        """
import os, sys
import pytest
from mcore_gradfix.check import CheckError, Layout, check_builder
from tests.check.builders import VOCABULARY, gpt

before = dict(os.environ)
report = check_builder(gpt, Layout(tp=2), vocab_size=VOCABULARY)
assert report.ok and len(report.gradients) > 5
assert "megatron" not in sys.modules and dict(os.environ) == before
with pytest.raises(CheckError, match="top level of a module"):
    check_builder(lambda layout: gpt(layout), Layout(tp=2), vocab_size=VOCABULARY)
"""
    )
