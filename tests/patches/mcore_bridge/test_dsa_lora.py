"""A whole model with DeepSeek sparse attention, whose indexer two patches would each mend."""

import pytest

from mcore_gradfix.check import Layout, check_model
from tests.check.inputs import config_file, fixes, row


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")  # earlier ones cannot take packed batches
def test_adapters_on_the_indexer_are_counted_tp_times_unless_patched(tmp_path):
    path = config_file(tmp_path, "deepseek_v32")
    no_losses = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    targets = ["indexer.linear_wk", "linear_proj"]  # one on `linear_kv_up_proj` has its own fault
    report = check_model(path, Layout(tp=2, sp=True), lora=targets, config=no_losses)
    report.assert_ok()
    found = fixes(row(report, "indexer.linear_wk.lora_A.weight"))
    assert found == {"dsa_indexer": "counted TP times"}
