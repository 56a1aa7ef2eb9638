import gc

import pytest
from mcore_bridge.model.modules.ple import Qwen4ExpTextPLELayer

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job
from mcore_gradfix.rigs.tiny import tiny_config
from tests.patches.runs import endings, full, one_rank, patched, run_with, unpatched

from .ple_layer import LAYER, PleAlone

REPLICATED = {
    f"{name}.weight"
    for name in ("key_proj", "value_proj", "norm_key", "norm_query", "norm_conv", "conv1d")
}
SP2 = Layout(tp=2, sp=True)
QWEN4_EXP = language_model_job(tiny_config("qwen4_exp"))


def assert_only_ple_is_multiplied(run, factor):
    assert endings(run.wrong, 2) == REPLICATED
    for name, found in run.wrong.items():
        assert ".ple." in f".{name}"
        assert found.is_a_multiple
        assert found.ratio == pytest.approx(factor, rel=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("batching", LAYER)
@pytest.mark.parametrize("tp", [2, 4, 8])
def test_under_sp_the_gradient_is_tp_times_too_large_until_patched(tp, batching):
    job, layout = LAYER[batching], Layout(tp=tp, sp=True)
    assert all(grad.any() for grad in one_rank(job).grads.values())
    assert_only_ple_is_multiplied(unpatched(job, layout), tp)

    run = patched(job, layout)
    assert not run.wrong
    assert run.status["ple_tp_average"].changes == (
        f"6 parameters of PLE averaged over TP, not summed (removed x{tp})",
    )


@pytest.mark.parametrize("batching", LAYER)
@pytest.mark.parametrize("tp", [2, full(4), full(8)])
def test_without_sp_nothing_is_wrong_and_nothing_changes(tp, batching):
    job, layout = LAYER[batching], Layout(tp=tp)
    run = patched(job, layout)
    assert not run.wrong
    assert run.is_identical_to(unpatched(job, layout))
    assert not run.status["ple_tp_average"].changes


@pytest.mark.full
@pytest.mark.parametrize("layout", [Layout(2, True, ep=2), Layout(2, True, ep=2, dp=2)], ids=str)
def test_in_a_whole_qwen4_exp(layout):
    assert_only_ple_is_multiplied(unpatched(QWEN4_EXP, layout), 2)
    assert not patched(QWEN4_EXP, layout).wrong


@pytest.mark.parametrize("hidden_from_gc", [False, True])
def test_a_model_that_was_built_before_apply_is_still_fixed(hidden_from_gc):
    def take_step(build):
        trainer = build()
        if hidden_from_gc:
            gc.freeze()
        found = mcore_gradfix.apply(strict=True)
        assert bool(found["ple_tp_average"].changes) != hidden_from_gc
        return trainer.step()

    assert not run_with(LAYER["padded"], SP2, take_step).wrong


def test_rank_0_alone_logs_one_line_however_many_steps_and_applies(capfd):
    def take_step(build):
        mcore_gradfix.apply(skip="grad_norm_shards")
        trainer = build()
        mcore_gradfix.apply(skip="grad_norm_shards")
        first = trainer.step()
        trainer.step()
        return first

    assert not run_with(LAYER["padded"], SP2, take_step).wrong
    greeting, *lines = (n for n in capfd.readouterr().err.splitlines() if "mcore_gradfix" in n)
    assert greeting.startswith(f"[mcore_gradfix] version {mcore_gradfix.__version__}: ")
    assert lines == [
        "[mcore_gradfix] ple_tp_average: 6 parameters of PLE averaged over TP, not summed "
        "(removed x2)"
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    "tags", [{"average_gradients_across_tp_domain": True}, {"sequence_parallel": False}], ids=str
)
def test_a_layer_that_carries_a_back_ported_fix_is_left_alone(tags):
    """No release has the fix yet, so both ways of writing it are put on the real layer."""

    def build(layout):
        model = PleAlone(layout)
        for name in REPLICATED:
            vars(model.ple.get_parameter(name)).update(tags)
        return model

    job = Job(build, LAYER["padded"].token_losses)
    run = patched(job, SP2)
    assert not run.wrong
    assert run.is_identical_to(unpatched(job, SP2))
    assert not run.status["ple_tp_average"].changes


def test_a_forward_that_does_not_gather_is_unsupported(monkeypatch):
    monkeypatch.setattr(Qwen4ExpTextPLELayer, "forward", Qwen4ExpTextPLELayer._forward_impl)
    (found,) = run_ranks(lambda: mcore_gradfix.apply()["ple_tp_average"], 1)
    assert found.state == "unsupported"
    assert "not the code in which the fault was measured" in found.warnings[0]
