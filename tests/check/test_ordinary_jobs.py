"""What people hand to `check MODEL` gets a verdict, and on the job that they meant."""

import json

import pytest

from mcore_gradfix.check import CheckError, Layout, check_model
from mcore_gradfix.harness.trainer import Trainer

from .inputs import config_file, parametrize, run_check
from .published import published


def verdict(capfd, *arguments):
    code, output, errors = run_check(capfd, *arguments, "--json")
    assert code == 0, errors or output
    return json.loads(output)


def tiny(found):
    return {change["field"]: change["tiny"] for change in found["shrunk"]}


@pytest.mark.full
@parametrize(
    ("flags", "setting", "value"),
    recompute=("--dp 2 --recompute-granularity full", "recompute_method", "uniform"),
    commas=("--cp 2 --cp-comm-type p2p,p2p,a2a", "cp_comm_type", ["p2p", "a2a"]),
    json=('--cp 2 --set cp_comm_type=["a2a","p2p","p2p"]', "cp_comm_type", ["a2a", "p2p"]),
)
def test_settings_are_fitted_to_the_few_layers(flags, setting, value, tmp_path, capfd):
    found = verdict(capfd, config_file(tmp_path), *flags.split())
    assert found["settings"]["config"][setting] == value


@pytest.mark.full
def test_a_narrow_head_is_not_widened(tmp_path, capfd):
    path = config_file(tmp_path, "glm4_moe", head_dim=64, partial_rotary_factor=1 / 16)
    assert "head_dim" not in tiny(verdict(capfd, path, "--dp", 2))


@pytest.mark.full
def test_mixtral_is_built_as_a_plain_gpt_and_says_so(tmp_path, capfd):
    found = verdict(capfd, published(tmp_path, "Mixtral"), "--ep", 2)
    assert any(".experts." in row["name"] for row in found["gradients"])
    assert any("built as a plain GPT" in line for line in found["left_out"])


@pytest.mark.full
def test_minimax_with_its_own_class_keeps_the_rotary_share(tmp_path, capfd):
    model = published(tmp_path, "MiniMax-M2")
    sizes = tiny(verdict(capfd, model, "--dp", 2, "--trust-remote-code"))
    assert sizes["head_dim"] == 2 * sizes["rotary_dim"]


def test_a_lora_checkpoint_stands_for_its_base_model(tmp_path, capfd):
    (adapter := tmp_path / "checkpoint-3").mkdir()
    settings = {"base_model_name_or_path": str(config_file(tmp_path, "qwen2").parent)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    assert verdict(capfd, adapter, "--dp", 2, "--lora")["model_type"] == "qwen2"
    (tmp_path / "config.json").unlink()
    with pytest.raises(CheckError, match=r"is a LoRA checkpoint.*is not on this machine"):
        check_model(adapter, Layout(dp=2))


def test_an_args_json_as_the_model_is_judged_as_its_job(tmp_path, capfd):
    job = {"model": str(config_file(tmp_path, "qwen2").parent), "model_type": "qwen3"}
    job |= {"swift_version": "4.6.0", "tensor_model_parallel_size": 2, "tuner_type": "lora"}
    (tmp_path / "args.json").write_text(json.dumps(job))
    found = verdict(capfd, tmp_path / "args.json")
    assert (found["model_type"], found["layout"]["tp"]) == ("qwen2", 2)
    assert found["settings"]["lora"]
    with pytest.raises(CheckError, match=r"args\.json"):
        check_model(tmp_path / "args.json", Layout(dp=2))


@pytest.mark.full
def test_the_judged_step_overlaps_its_reductions(tmp_path, monkeypatch):
    step = Trainer.step

    def only_after_the_first(trainer):
        assert len(groups := trainer.ddp.bucket_groups) > 1
        found = step(trainer)
        assert not any(group.is_first_batch for group in groups)
        return found

    monkeypatch.setattr(Trainer, "step", only_after_the_first)
    assert check_model(config_file(tmp_path), Layout(dp=2), overlap_grad_reduce=True).ok
