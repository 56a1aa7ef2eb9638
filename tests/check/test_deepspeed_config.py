"""Reading a DeepSpeed config as people keep it. No framework is imported."""

import json
from types import SimpleNamespace

import pytest

from mcore_gradfix.check import CheckError
from mcore_gradfix.check.inputs.deepspeed_config import from_file, from_swift
from mcore_gradfix.check.trainers.deepspeed import tiny_job
from mcore_gradfix.check.trainers.deepspeed.options import DeepSpeedOptions
from tests.support import ROOT

from .inputs import read_command, run_check

EXAMPLE = ROOT / "examples" / "ds_config.json"
ACCELERATE = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: {precision}
deepspeed_config:
  {own}
"""


def plan(source, overrides):
    config, job = tiny_job(source, overrides, False, DeepSpeedOptions())
    return SimpleNamespace(**vars(config), job=job)


def planned(folder, content, name="ds.json", encoding="utf-8", config=()):
    path = folder / name
    path.write_bytes(
        (content if isinstance(content, str) else json.dumps(content)).encode(encoding)
    )
    return plan(from_file(str(path)), dict(config))


def summary(found):
    job = found.job
    offload = job.config["zero_optimization"].get("offload_optimizer", {}).get("device")
    return job.driver, job.stage, job.dtype, job.micro_batches, offload


def test_auto_values_are_filled_in_and_reported(tmp_path):
    found = planned(tmp_path, EXAMPLE.read_text())
    assert summary(found) == ("trainer", 2, "bfloat16", 4, None)
    assert {each.field for each in found.changed} >= {"bf16.enabled", "gradient_accumulation_steps"}
    assert "auto" not in json.dumps(found.job.config)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [({"bf16.enabled": False}, "float32"), ({"fp16.enabled": True}, "float16")],
    ids=str,
)
def test_a_value_that_is_set_decides_the_other_autos(tmp_path, given, dtype):
    config = {**given, "gradient_accumulation_steps": 1}
    assert summary(planned(tmp_path, EXAMPLE.read_text(), config=config))[2:4] == (dtype, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_trailing_commas_and_windows_files_read_as_clean_ones(tmp_path, encoding):
    text = (
        '// ours\r\n{"zero_optimization": {"stage": 3,}, # note\r\n"bfloat16": {"enabled": true},}'
    )
    assert summary(planned(tmp_path, text, encoding=encoding)) == ("loop", 3, "bfloat16", 1, None)


def test_batch_sizes_imply_accumulation(tmp_path):
    sizes = {"train_batch_size": 256, "train_micro_batch_size_per_gpu": 2}
    assert planned(tmp_path, sizes).job.micro_batches == 4


def test_no_tracker_path_or_vast_bucket_is_passed_on(tmp_path):
    offload = {"device": "nvme", "nvme_path": "/mnt/fast"}
    zero = {"stage": 3, "offload_optimizer": offload, "reduce_bucket_size": 5e8}
    config = {"zero_optimization": zero, "wandb": {"enabled": True}, "compile": {}}
    found = planned(tmp_path, config)
    assert found.job.config.keys() == {"zero_optimization"}
    assert found.job.config["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    assert found.job.config["zero_optimization"]["reduce_bucket_size"] == 100
    assert not found.not_run


@pytest.mark.parametrize(
    ("config", "not_run"),
    [
        ({"compile": {"deepcompile": True}, "amp": {"enabled": False}}, ["compile"]),
        ({"sequence_parallel_size": 4, "_comment": "ours"}, ["sequence_parallel_size"]),
        ({"sequence_parallel_size": 1, "optimizer": {"type": "AdamW"}}, []),
        ({"optimizer": {"type": "OneBitAdam"}}, ["the optimizer OneBitAdam"]),
        (
            {"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}},
            ["zero_optimization.zero_quantized_gradients"],
        ),
    ],
)
def test_a_setting_that_changes_the_algorithm_is_kept_apart(config, not_run, tmp_path):
    assert planned(tmp_path, {"gradient_clipping": 1, **config}).not_run == not_run


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("no", "float32")])
def test_accelerates_yaml(tmp_path, precision, dtype):
    own = "zero_stage: 1\n  gradient_accumulation_steps: 2\n  offload_optimizer_device: cpu"
    found = planned(tmp_path, ACCELERATE.format(precision=precision, own=own), "a.YAML")
    assert summary(found) == ("accelerate", 1, dtype, 2, "cpu")


def test_accelerates_yaml_that_names_a_file_beside_it(tmp_path):
    (tmp_path / "beside.json").write_text(EXAMPLE.read_text())
    text = ACCELERATE.format(precision="fp16", own="deepspeed_config_file: beside.json")
    assert summary(planned(tmp_path, text, "a.yml")) == ("accelerate", 2, "float16", 4, None)


@pytest.mark.parametrize(
    ("before", "flags", "expected"),
    [
        ("NPROC_PER_NODE=8", "--torch_dtype float16", ("float16", 2)),
        ("NPROC_PER_NODE=8", "--per_device_train_batch_size=2", ("bfloat16", 1)),
        ("", "--gradient-accumulation-steps 3 --bf16 true", ("bfloat16", 3)),
        ("NPROC_PER_NODE=4 NNODES=1:2", "--fp16 --optim muon --dataset a b", ("float16", 2)),
    ],
)
def test_a_swift_command_fills_the_autos(before, flags, expected):
    command = read_command(f"{before} swift sft --model M --deepspeed {EXAMPLE} {flags}")
    found = plan(from_swift(command), {})
    assert summary(found) == ("trainer", 2, *expected, None)


def test_an_environment_named_swift_is_not_the_command():
    assert read_command("conda run -n swift megatron sft --model M").program == "megatron"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "none of the keys"),
        ('{"model_type": "qwen3"}', "none of the keys"),
        ("[1]", "must hold a JSON object"),
        ('{"zero_optimization": {"stage": 2}', "not valid JSON"),
        ('{"bf16": {}, "bf16": {}}', "'bf16' twice"),
        ('{"bf16": {"enabled": "false"}}', "bf16.enabled .* must be true, false"),
        ('{"bf16": true}', "bf16 .* must be an object"),
        ('{"bf16": {"enabled": true}, "fp16": {"enabled": true}}', "both fp16 and bf16"),
        ('{"zero_optimization": {"stage": 4}}', "must be 0, 1, 2 or 3"),
        ('{"gradient_accumulation_steps": 0}', "whole number from 1"),
        ('{"gradient_clipping": "high"}', "must be a number"),
        ('{"distributed_type": "FSDP"}', "does not set distributed_type: DEEPSPEED"),
        pytest.param("[" * 50_000, "not valid JSON", id="deep"),
        pytest.param(" " * 2_000_000, "over 1 MB", id="large"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(CheckError, match=cause):
        planned(tmp_path, content)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--deepspeed", EXAMPLE, "--tp", 2], "--tp is for Megatron"),
        (["--driver", "loop"], "--driver needs --deepspeed"),
        (["--deepspeed", EXAMPLE, "--", "swift", "sft"], "cannot go with a command"),
    ],
)
def test_flags_that_do_not_fit_are_refused(capfd, arguments, cause):
    code, _, error = run_check(capfd, *arguments)
    assert code == 2
    assert cause in error
