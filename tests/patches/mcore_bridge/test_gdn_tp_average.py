"""Gated delta net has one fault under SP and another without. Each patch keeps to its own."""

from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.tiny import tiny_config
from tests.patches.runs import endings, patched, unpatched

JOB = language_model_job(tiny_config("qwen3_5"))


def test_under_sp_the_factor_that_was_removed_is_reported():
    after = patched(JOB, Layout(2, sp=True))
    assert after.status["gdn_tp_average"].changes[0].endswith("(removed x2)")
    assert not after.status["gdn_out_norm_sum"].changes


def test_without_sp_only_out_norm_needs_mending():
    assert endings(unpatched(JOB, Layout(2)).wrong, 2) == {"out_norm.weight"}
    after = patched(JOB, Layout(2))
    assert not after.wrong
    assert not after.status["gdn_tp_average"].changes
