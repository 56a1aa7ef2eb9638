"""The Python entry, and each diagnosis on a fault that was planted for it."""

import functools

import pytest
import torch

from mcore_gradfix.check import CheckError, Layout, check_builder, runs
from tests.support import run_python

from .builders import (
    VOCABULARY,
    gpt,
    with_an_adapter_on_a_gated_mlp,
    with_faults,
    with_norm,
    without_sp,
)
from .inputs import parametrize, row

SP2 = Layout(tp=2, sp=True)
check = functools.partial(check_builder, vocab_size=VOCABULARY)


def tag(**tags):
    return lambda weight: vars(weight).update(tags)


def gradient(change):
    return lambda weight: weight.register_hook(change)


ATTENTION, MLP = "layers.0.self_attention", "layers.0.mlp"
PLANTED = {
    SP2: {
        "never reduced across TP": ("final_layernorm.weight", tag(sequence_parallel=False)),
        "divided by TP": (
            f"{ATTENTION}.linear_qkv.layer_norm_weight",
            tag(average_gradients_across_tp_domain=True),
        ),
        "counted TP times": (f"{MLP}.linear_fc1.layer_norm_weight", gradient(lambda g: 2 * g)),
        "not finite": ("final_layernorm.bias", gradient(lambda g: g / 0)),
        "trained on one rank only": (f"{MLP}.linear_fc2.bias", lambda w: w.requires_grad_(False)),
    },
    Layout(dp=2): {
        "scaled wrongly": ("final_layernorm.weight", gradient(lambda g: 1.001 * g)),
        "part of it is wrong": ("final_layernorm.bias", gradient(lambda g: g.flip(0))),
    },
    Layout(cp=2): {"no gradient arrives": ("final_layernorm.weight", gradient(torch.zeros_like))},
}
"""By layout and diagnosis: a parameter, and how to plant the fault in it."""


@pytest.mark.parametrize("layout", PLANTED, ids=str)
def test_each_planted_fault_is_named_and_stands_out(layout):
    def plant(decoder):
        for name, change in PLANTED[layout].values():
            change(decoder.get_parameter(name))

    report = check(with_faults(plant), layout)
    wrong = {found.name: found.patched for found in report.gradients if not found.patched.ok}
    assert {name: found.diagnosis for name, found in wrong.items()} == {
        name.replace(".0.", ".*."): diagnosis for diagnosis, (name, _) in PLANTED[layout].items()
    }
    for found in wrong.values():
        differ = found.diagnosis in ("never reduced across TP", "not finite")
        assert found.replicas_agree != differ
    assert report.loss.patched.ok and not report
    with pytest.raises(AssertionError, match=r"(?s)NO PATCH.*Worst +decoder\.\S+ on rank"):
        report.assert_ok()


def test_a_different_forward_pass_is_not_blamed_on_a_reduction():
    def plant(decoder):
        decoder.final_layernorm.register_forward_hook(lambda _, __, hidden: 1.5 * hidden)

    report = check(with_faults(plant), SP2)
    assert {r.patched.diagnosis for r in (report.loss, *report.gradients)} == {"forward differs"}


def test_a_wrong_norm_is_seen_even_in_bf16():
    report = check(with_norm(tag(tensor_model_parallel=True), bf16=True), SP2)
    assert [found.name for found in report.wrong_rows("patched")] == ["gradient norm"]
    assert report.grad_norm.patched.diagnosis == "counts replicas again"


def test_the_bf16_tolerance_follows_the_rounding_and_sees_a_tenth():
    report = check(with_norm(gradient(lambda grad: 1.1 * grad), bf16=True), SP2)
    assert {r.name for r in report.gradients if not r.patched.ok} == {"final_layernorm.weight"}
    assert min(r.patched.tolerance for r in report.gradients) > torch.finfo(torch.bfloat16).eps


@pytest.mark.full
def test_a_sound_model_passes_on_virtual_stages_with_tied_embeddings():
    report = check(functools.partial(gpt, stages=True), Layout(tp=2, sp=True, pp=2, vpp=2))
    report.assert_ok()
    assert row(report, "linear_qkv.weight").tensors == 4
    assert row(report, "word_embeddings.weight").patched.replicas_agree


def test_an_adapters_first_factor_is_not_taken_for_two_stacked_projections():
    report = check(with_an_adapter_on_a_gated_mlp, Layout(tp=2))
    report.assert_ok()
    assert row(report, "adapter.linear_in.weight")


@pytest.mark.full
def test_tied_embeddings_that_are_not_reduced_across_stages():
    def build(layout):
        (chunk,) = gpt(layout, stages=True)
        if layout.pp > 1:
            weight = chunk.shared_embedding_or_output_weight()
            weight.register_hook(lambda grad: grad * chunk.pre_process)
        return chunk

    wrong = check(build, Layout(pp=2)).wrong_rows("patched")
    assert [found.name for found in wrong] == ["gradient norm", "embedding.word_embeddings.weight"]


@pytest.mark.full
def test_a_mean_loss_under_cp_is_mended():
    report = check(functools.partial(gpt, calculate_per_token_loss=False), Layout(cp=2))
    assert report.ok
    assert {fix.patch for row in report.gradients for fix in row.fixes} == {"cp_mean_loss"}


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


@pytest.mark.full
def test_ranks_that_wait_for_each_other_are_placed(monkeypatch):
    def wait_for_the_other(decoder):
        torch.distributed.recv(torch.zeros(1), 1 - torch.distributed.get_rank())

    monkeypatch.setattr(runs, "_IDLE_SECONDS", 1)
    where = r"\(rank 0 in wait_for_the_other, rank 1 in wait_for_the_other\)"
    with pytest.raises(CheckError, match=f"hang, each waiting for another {where}"):
        check(with_faults(wait_for_the_other), SP2)


@pytest.mark.full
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
