"""What the flags and ms-swift's `args.json` ask for. A real one is read in `tests/ms_swift`."""

import argparse
import json

import pytest

from mcore_gradfix.check import CheckError, Layout, flags
from mcore_gradfix.check.options import given_for
from mcore_gradfix.check.trainers import own_step

from .inputs import config_file, parametrize

JOB = {
    "model": "team/model",
    "model_dir": "/on/another/machine",
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "virtual_pipeline_model_parallel_size": None,
    "data_parallel_size": 64,
    "sequence_parallel": True,
    "padding_free": False,
    "tuner_type": "lora",
    "target_modules": ["linear_qkv"],
    "moe_aux_loss_coeff": [1e-6],
    "moe_z_loss_coeff": None,
    "recompute_granularity": "full",
    "recompute_num_layers": 8,
    "fp8_format": "hybrid",
    "hub_token": "secret",
}


def interpret(*words):
    parser = argparse.ArgumentParser()
    flags.add_arguments(parser)
    arguments = parser.parse_args(map(str, words))
    model, layout, options = own_step.interpret(flags.given_in(arguments))
    return (
        model,
        layout,
        own_step.ModelOptions(**options, patches=flags.chosen_patches(arguments, {})),
    )


def from_args(folder, *words, **changes):
    (folder / "args.json").write_text(json.dumps(JOB | changes), "utf-8-sig")
    return interpret("--from-args", folder, *words)


@parametrize(
    "words",
    short="--tp 2 --sp --ep 4",
    megatron="--tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 4",
    ms_swift="--tensor_model_parallel_size 2 --sequence_parallel true --ep 4",
)
def test_spellings_and_the_least_dp_that_fits(words):
    _, layout, options = interpret("model", *words.split())
    assert layout == Layout(tp=2, sp=True, ep=4, dp=2)
    assert options.packed and options.distributed_optimizer and not options.lora


def test_a_job_is_read_with_fewer_replicas_and_visible_losses(tmp_path):
    model, layout, options = from_args(tmp_path)
    assert (model, layout) == ("team/model", Layout(tp=2, sp=True, pp=2, dp=2))
    assert (options.lora, options.packed) == (["linear_qkv"], False)
    assert given_for("config", options) | options.config == {
        "moe_aux_loss_coeff": [0.1],
        "moe_z_loss_coeff": None,
        "recompute_granularity": "full",
        "recompute_num_layers": 1,
    }
    assert options.left_out == ["the job's fp8_format", "DP=64, which ran as DP=2"]
    assert "secret" not in repr(options)


def test_a_coefficient_of_null_is_zero(tmp_path):
    assert from_args(tmp_path, moe_aux_loss_coeff=None)[2].moe_aux_loss_coeff == 0


def test_flags_hold_over_the_file_and_a_checkpoint_has_the_config(tmp_path):
    config_file(tmp_path)
    model, layout, options = from_args(tmp_path, "--tp", 1, "--dp", 1, "--packed")
    assert (model, layout, options.packed) == (str(tmp_path), Layout(pp=2), True)


def test_the_variables_choose_the_patches_as_in_the_job(monkeypatch):
    monkeypatch.setenv("MCORE_GRADFIX_SKIP", "ple_tp_average")
    monkeypatch.setenv("MCORE_GRADFIX_GUARD", "raise")
    assert interpret("model")[2].patches == {"skip": ["ple_tp_average"]}


@parametrize(
    ("changes", "cause"),
    fsdp=({"use_megatron_fsdp": True}, "use_megatron_fsdp=True cannot be checked"),
    classifier=({"task_type": "seq_cls"}, "task_type='seq_cls' cannot be checked"),
    text_for_a_size=({"tensor_model_parallel_size": "2"}, "must be int"),
    text_for_a_switch=({"sequence_parallel": "false"}, "must be bool"),
    numbers_for_targets=({"target_modules": [1]}, "must be list or str"),
)
def test_a_job_that_a_check_would_misread_is_refused(changes, cause, tmp_path):
    with pytest.raises(CheckError, match=cause):
        from_args(tmp_path, **changes)
