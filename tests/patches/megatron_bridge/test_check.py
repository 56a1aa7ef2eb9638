"""`check --backend megatron-bridge`."""

import json

import pytest

from mcore_gradfix.check import CheckError, Layout, check_model
from mcore_gradfix.check.trainers import own_step
from mcore_gradfix.rigs.tiny import tiny_config
from tests.forked import mcore_gradfix_command
from tests.patches.runs import full

SP = Layout(2, sp=True)
BACKEND = {"backend": "megatron-bridge"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for model_type in ("qwen3", "qwen3_moe"):
        tiny_config(model_type, intermediate_size=48).to_json_file(folder / f"{model_type}.json")
    return folder


def fixes(report):
    return {fix.patch for row in report.rows for fix in row.fixes}


def test_the_command_names_the_fault_of_lora_under_sp(models):
    words = ("--backend", "megatron-bridge", "--lora", "--tp", 2, "--sp", "--json")
    report = json.loads(mcore_gradfix_command("check", models / "qwen3.json", *words))
    assert (report["verdict"], report["settings"]["backend"]) == ("matches", "megatron-bridge")
    assert "megatron-bridge" in report["versions"]
    assert "mcore-bridge" not in report["versions"]
    named = {fix["patch"] for row in report["gradients"] for fix in row["fixes"]}
    assert named == {"gathered_norm_grad"}


@pytest.mark.full
@pytest.mark.stack("megatron-bridge-0.6.2", "megatron-bridge-0.8.0")
def test_experts_under_ep_and_one_rank_against_transformers(models):
    options = {"lora": ["all-linear", "all-router"], "against": "transformers", **BACKEND}
    report = check_model(models / "qwen3_moe.json", Layout(2, sp=True, ep=2), **options)
    assert report.ok
    assert report.against_transformers
    assert fixes(report) >= {"adapter_tp_sync", "adapter_ep_norm"}


@pytest.mark.full
@pytest.mark.parametrize(("kind", "sign"), [("dora", "magnitude"), ("canonical_lora", "adapter_q")])
def test_other_kinds_of_adapter(kind, sign, models):
    config = {"lora.type": kind, "lora.dim": 4}
    report = check_model(models / "qwen3.json", SP, lora=True, config=config, **BACKEND)
    assert report.ok
    assert any(sign in row.name for row in report.wrong_rows("unpatched"))


@pytest.mark.full
def test_full_fine_tuning_on_a_pipeline(models):
    assert check_model(models / "qwen3.json", Layout(2, sp=True, pp=2), **BACKEND).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": ["q_proj"]}, "no module matches the LoRA target 'q_proj'; try linear_qkv"),
        ({"lora": ".*qkv"}, "a list of LoRA targets"),
        ({"lora": True, "modules_to_save": ["router"]}, "modules_to_save is PEFT's"),
        ({"lora": True, "config": {"lora.type": "vera"}}, "lora.type must be one of lora, "),
        ({"lora": True, "config": {"lora.rank": 4}}, "no field 'lora.rank'"),
        full({"config": {"lora.alpha": 4}}, "lora.alpha is a setting of LoRA, which is off"),
        ({"backend": "nemo"}, "backend must be mcore-bridge or megatron-bridge, not 'nemo'"),
    ],
)
def test_bad_input_is_named(options, message, models):
    with pytest.raises(CheckError, match=message):
        check_model(models / "qwen3.json", SP, **BACKEND | options)


def test_an_architecture_that_it_lacks_is_named(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neox", **sizes}))
    with pytest.raises(CheckError, match=r"megatron-bridge cannot read the config: .*GPTNeoX"):
        check_model(tmp_path, SP, **BACKEND)


@pytest.mark.parametrize(
    ("installed", "default"),
    [(["megatron-bridge"], "megatron-bridge"), ([*own_step.STACKS], "mcore-bridge")],
)
def test_the_default_is_the_one_that_is_installed(installed, default, monkeypatch):
    monkeypatch.setattr(own_step, "installed_version", dict.fromkeys(installed, "1").get)
    assert own_step.chosen_backend(None) == default


def test_a_backend_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setattr(own_step, "installed_version", {"mcore-bridge": "1"}.get)
    with pytest.raises(CheckError, match="the backend megatron-bridge is not installed"):
        own_step.chosen_backend("megatron-bridge")
