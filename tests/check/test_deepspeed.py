"""`check --deepspeed` on the real engine."""

import json
import shlex

import pytest

from mcore_gradfix.check import check_deepspeed
from mcore_gradfix.cpu.deepspeed import hide_what_needs_a_gpu
from tests import two_devices
from tests.docs.blocks import code_blocks, shows
from tests.forked import mcore_gradfix_command
from tests.support import ROOT

from .inputs import config_file

pytestmark = pytest.mark.stack("deepspeed-0.17.6")

EXAMPLE = "examples/ds_config.json"


@pytest.fixture(scope="module", autouse=True)
def trainer_is_imported():
    hide_what_needs_a_gpu()
    from transformers import Trainer  # noqa: F401  (once, not in each check)


def check(*arguments, exit_code=0):
    return json.loads(mcore_gradfix_command("check", "--json", *arguments, exit_code=exit_code))


def shares(report):
    return {
        (each["run"], each["step"]): [round(share, 3) for share in each["micro_batches"]]
        for each in report["shares"]
    }


def test_the_manuals_example_prints_what_it_shows():
    (_, command), (_, excerpt), *_ = code_blocks(ROOT / "docs" / "deepspeed.md")
    assert shows(mcore_gradfix_command(*shlex.split(command)[1:]), excerpt)


def test_a_swift_command_is_judged_unpatched_with_each_micro_batchs_share():
    config = json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    command = "swift", "sft", "--deepspeed", config, "--gradient_accumulation_steps", 16
    report = check("--unpatched", "--", *command, exit_code=1)
    assert (report["schema_version"], report["verdict"]) == (1, "differs")
    assert shares(report)["unpatched", 2] == [1, 0, 0, 1]
    assert shares(report)["patched", 2] == [1, 1, 1, 1]
    assert {fix["patch"] for row in report["gradients"] for fix in row["fixes"]} == {
        "offload_running_sum"
    }


def test_zero_plus_plus_with_ulysses_does_not_pass():
    config = json.dumps({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}})
    command = "swift", "sft", "--deepspeed", config, "--sequence_parallel_size", 2
    report = check("--", *command, exit_code=2)
    assert [each["what"] for each in report["unjudged"]] == [
        "--sequence_parallel_size",
        "zero_optimization.zero_quantized_weights",
    ]
    assert "mcore-gradfix record" in report["next_step"]


def test_a_dynamic_loss_scale_grows_within_the_check():
    given = "--set", "fp16.enabled=true", "--set", "zero_optimization.stage=1", "--driver", "loop"
    report = check("--deepspeed", EXAMPLE, *given)
    assert "loss_scale_growth" in {f["patch"] for row in report["gradients"] for f in row["fixes"]}


def test_a_sound_config_matches_unpatched():
    report = check("--deepspeed", EXAMPLE, "--set", "zero_optimization.stage=3", "--unpatched")
    assert all(each == [1] * 4 for each in shares(report).values())


@pytest.mark.full
def test_on_a_device(monkeypatch):
    two_devices.emulate(monkeypatch.setattr)
    report = check("--deepspeed", EXAMPLE, "--driver", "loop", "--device", "cuda")
    assert (shares(report)["unpatched", 1], shares(report)["patched", 1]) == ([0, 0, 0, 1], [1] * 4)


def test_a_wrong_norm_alone_fails_the_check(tmp_path):
    (path := tmp_path / "ds.json").write_text('{"gradient_clipping": 1}')
    report = check("--deepspeed", path, "--ep", 2, "--skip", "moe_fp32_norm", exit_code=1)
    assert report["grad_norm"]["patched"]["diagnosis"] == "clips by another norm"
    assert not any(row["patched"]["diagnosis"] for row in report["gradients"])


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3", "qwen3_5"])
@pytest.mark.full
def test_with_a_model(tmp_path, model_type):
    report = check(config_file(tmp_path, model_type), "--deepspeed", EXAMPLE)
    assert report["shrunk"]
    assert shares(report)["unpatched", 1] == pytest.approx([0, 0, 0, 1], abs=0.01)


@pytest.mark.full
def test_from_python_it_runs_in_another_interpreter(tmp_path):
    (path := tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    report = check_deepspeed(path, overrides={"tensor_parallel.autotp_size": 8})
    report.assert_ok()
    assert {fix.patch for row in report.gradients for fix in row.fixes} == {"autotp_head_norms"}
