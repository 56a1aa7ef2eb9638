"""Whole models on the CPU stack against transformers, which shares no code with it."""

import pytest

from mcore_gradfix.check import Layout, check_model
from mcore_gradfix.compare.difference import TOLERANCE
from tests.check.inputs import config_file
from tests.check.published import published
from tests.patches.runs import full


@pytest.mark.parametrize(
    "model_type", ["qwen3", *map(full, ("deepseek_v3", "qwen3_next", "qwen4_exp"))]
)
def test_loss_and_gradients_of_packed_batches(model_type, tmp_path):
    report = check_model(config_file(tmp_path, model_type), Layout(), against="transformers")
    report.assert_ok()  # the norm too
    assert sum(row.tensors for row in report.against_transformers) > 15
    assert max(row.patched.error for row in report.against_transformers) < TOLERANCE


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")
def test_mamba_on_a_layout_and_against_transformers(tmp_path):
    model, layout = published(tmp_path, "Nemotron-H"), Layout(tp=2, sp=True, ep=2)
    report = check_model(model, layout, against="transformers")
    report.assert_ok()
    assert any(row.name.endswith("mixer.A_log") for row in report.against_transformers)
