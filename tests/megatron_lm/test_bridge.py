"""`check -- torchrun SCRIPT` on a recipe of Megatron-Bridge."""

import json
from pathlib import Path

import pytest

from mcore_gradfix import cpu
from mcore_gradfix.check import Layout, check_command
from mcore_gradfix.rigs.architectures import full_size_config

SCRIPT = Path(__file__).with_name("recipe.py")
SP2 = "model.tensor_model_parallel_size=2 model.sequence_parallel=true"
FSDP = """ddp.use_megatron_fsdp=true 'checkpoint.ckpt_format="fsdp_dtensor"'
'ddp.data_parallel_sharding_strategy="optim_grads_params"'"""


@pytest.fixture(autouse=True)
def beside_the_models_config(tmp_path, monkeypatch):
    cpu.preload("megatron.bridge.training.pretrain", "megatron.bridge.recipes")
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "meta-llama" / "Llama-3.2-1B").mkdir(parents=True)
    own = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(full_size_config("llama") | own))


@pytest.mark.parametrize(
    ("words", "layout", "patches"),
    [
        ("pretrain", Layout(dp=2), set()),
        pytest.param(f"pretrain {FSDP}", Layout(dp=2), {"fsdp_fused_wgrad"}, id="FSDP"),
        (f"peft {SP2}", Layout(2, sp=True), {"gathered_norm_grad"}),
        ("sft model.pipeline_model_parallel_size=2", Layout(pp=2), set()),
        (
            "sft model.context_parallel_size=2 model.calculate_per_token_loss=true",
            Layout(cp=2),
            set(),
        ),
    ],
)
def test_a_recipe_gets_a_verdict_and_nothing_is_written(words, layout, patches, tmp_path):
    report = check_command(f"torchrun --nproc-per-node 2 {SCRIPT} {words}")
    assert report.ok, str(report)
    assert (report.layout, len(report.updates)) == (layout, 5)
    assert {fix.patch for row in report.gradients for fix in row.fixes} == patches
    assert [each.name for each in tmp_path.iterdir()] == ["meta-llama"]
