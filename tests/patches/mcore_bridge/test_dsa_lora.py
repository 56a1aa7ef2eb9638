"""A whole model with DeepSeek sparse attention, whose indexer two patches would each mend."""

import dataclasses

import pytest

from mcore_gradfix.check import Layout, check_model
from mcore_gradfix.harness.jobs import run_on_one_rank
from mcore_gradfix.harness.language_model import add_lora
from mcore_gradfix.rigs.bridge import shrunk_job
from tests.check.inputs import config_file, fixes, row
from tests.patches.failures import stops_with


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")  # earlier ones cannot take packed batches
def test_adapters_on_the_indexer_are_counted_tp_times_unless_patched(tmp_path):
    path = config_file(tmp_path, "deepseek_v32")
    no_losses = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    targets = ["indexer.linear_wk", "linear_proj"]  # one on `linear_kv_up_proj` has its own fault
    report = check_model(path, Layout(tp=2, sp=True), lora=targets, config=no_losses)
    report.assert_ok()
    found = fixes(row(report, "indexer.linear_wk.lora_A.weight"))
    assert found == {"dsa_indexer": "counted TP times"}


@pytest.mark.stack("bridge-1.6.5-mcore-0.19.2")
def test_a_bias_on_the_absorbed_adapter_stops_the_job():
    plain = shrunk_job("deepseek_v32", Layout(), packed=True)

    def step(**options):
        def build(layout):
            return add_lora(*plain.build(layout), ["linear_kv_up_proj"], **options)

        return run_on_one_rank(dataclasses.replace(plain, build=build), {})

    assert step().grad_norm > 0
    with stops_with("absorbed_mla_lora", "lora_bias has no effect"):
        step(lora_bias=True)
