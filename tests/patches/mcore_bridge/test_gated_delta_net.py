"""Both of gated delta net's faults, in a whole dense Qwen3.5."""

import pytest

from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from rigs.tiny import tiny_config
from tests.patches.runs import endings, patched, unpatched

JOB = language_model_job(tiny_config("qwen3_5"))


@pytest.mark.parametrize("tp", [2, 4])
def test_under_sp_the_fused_norm_is_multiplied_by_tp(tp):
    wrong = unpatched(JOB, Layout(tp, sp=True)).wrong
    assert endings(wrong, 2) == {"in_proj.layer_norm_weight"}
    assert [found.ratio for found in wrong.values()] == pytest.approx([tp], rel=1e-4)
    after = patched(JOB, Layout(tp, sp=True))
    assert not after.wrong
    assert after.status["gdn_tp_average"].changes[0].endswith(f"(removed x{tp})")
    assert not after.status["gdn_out_norm_sum"].changes


def test_without_sp_out_norm_is_partial():
    assert endings(unpatched(JOB, Layout(2)).wrong, 2) == {"out_norm.weight"}
    after = patched(JOB, Layout(2))
    assert not after.wrong
    assert not after.status["gdn_tp_average"].changes
