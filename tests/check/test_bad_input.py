"""Whatever cannot be judged gets one line that names the cause, and exit code 2."""

import codecs
import json

import pytest

from mcore_gradfix.check import host
from mcore_gradfix.check.inputs.model import read_config

from .inputs import config_file, parametrize, run_check


def assert_refused(capfd, cause, *arguments):
    code, output, errors = run_check(capfd, *arguments)
    assert (code, output) == (2, "")
    assert cause in errors
    assert errors.count("\n") == 1


@pytest.fixture
def no_stack(monkeypatch):
    monkeypatch.setattr(host, "load_stack", lambda *_: pytest.fail("it was not refused at once"))


@parametrize(
    ("content", "cause"),
    empty=(b"", "is not valid JSON"),
    cut_short=(b'{"model_type": "qwen3",', "is not valid JSON"),
    binary=(b"\x80\x81\x82\x83\x84", "is not valid JSON"),
    nested=(b"[" * 100_000, "is not valid JSON"),
    a_list=(b"[]", "must hold a JSON object"),
    no_type=(b"{}", "has no model_type"),
    text_for_a_size=(b'{"model_type": "qwen3", "hidden_size": "4096"}', "hidden_size must be"),
    no_heads=(b'{"model_type": "qwen3", "num_attention_heads": 0}', "num_attention_heads must"),
    endless=(b'{"model_type": "qwen3", "num_hidden_layers": 1000000000}', "is over 10000"),
    labels=(b'{"model_type": "qwen3", "num_labels": 1000000000}', "num_labels is over 100000"),
    large=(b" " * 10_000_001, "is over 10 MB"),
)
def test_a_malformed_file_is_refused_at_once(content, cause, tmp_path, capfd, no_stack):
    (tmp_path / "config.json").write_bytes(content)
    assert_refused(capfd, cause, tmp_path, "--tp", 2)


@parametrize(
    ("flags", "cause"),
    one_rank=("", "nothing to compare"),
    too_many=("--tp 4 --pp 2 --dp 3", "24 ranks, and the limit is 16"),
    zero=("--tp 0", "TP must be a whole number above 0"),
    negative=("--tp 2 --ep -1", "EP must be a whole number above 0"),
    sp_alone=("--dp 2 --sp", "needs TP above 1"),
    vpp_alone=("--dp 2 --vpp 2", "need PP above 1"),
    experts=("--tp 2 --dp 1 --ep 4", "EP x ETP = 4 does not divide"),
    patch=("--tp 2 --skip nothing", "unknown patch 'nothing'"),
    timeout=("--tp 2 --timeout nan", "timeout must be"),
)
def test_a_wrong_request_is_refused_at_once(flags, cause, tmp_path, capfd, no_stack):
    assert_refused(capfd, cause, config_file(tmp_path), *flags.split())


def test_a_missing_model_is_refused_at_once(tmp_path, capfd, no_stack):
    assert_refused(capfd, "No such file", tmp_path, "--tp", 2)
    assert_refused(capfd, "No such file", tmp_path / "absent", "--tp", 2)
    assert_refused(capfd, "--lora took 'model'", "--tp", 2, "--lora", "model")


@parametrize(
    ("model_type", "changes", "flags", "cause"),
    architecture=("qwen3", {"model_type": "gpt2"}, "--tp 2", "has no architecture 'gpt2'"),
    field=("qwen3", {"rms_norm_eps": "small"}, "--tp 2", "rms_norm_eps"),
    heads=("qwen3", {}, "--tp 3", "TP = 3 does not divide the model's num_attention_heads = 32"),
    layers=("deepseek_v3", {}, "--pp 2", "num_hidden_layers = 61"),
    stages=("qwen3", {}, "--pp 3 --decoder-first-pipeline-num-layers 1", "leave 31"),
    experts=("qwen3_moe", {}, "--ep 3", "EP = 3 does not divide"),
    dense=("qwen3", {}, "--ep 2", "has no experts"),
    setting=("qwen3", {}, "--tp 2 --set nothing=1", "has no field 'nothing'"),
    precision=("qwen3", {}, "--tp 2 --set bf16=true", "bf16 cannot be set"),
    target=("qwen3", {}, "--tp 2 --lora nothing", "on one rank failed: "),
    upstream=("qwen3_moe", {}, "--tp 2", "unpatched run at TP=2 failed: ValueError: During train"),
    vast_kernel=("qwen3_next", {"linear_conv_kernel_dim": 10**9}, "--dp 2", "over 4 GB of memory"),
    vast_rotation=("glm4_moe", {"partial_rotary_factor": 1e9}, "--dp 2", "over 4 GB of memory"),
    unknown=("qwen3", {"model_type": "qwen9"}, "--tp 2", "try a newer transformers"),
    gemma=("gemma4", {}, "--tp 2", "use mcore-bridge 1.8, or transformers 5.12"),
    glm=("glm_moe_dsa", {}, "--dp 2", "needs a newer megatron-core than 0.16.1: 0.19"),
    mamba=("nemotron_h", {}, "--dp 2", "needs a newer megatron-core than 0.16.1: 0.18"),
    sinks=("gpt_oss", {}, "--cp 2", "need --cp_comm_type a2a"),
    latent=("deepseek_v3", {}, "--tp 2", "need sequence parallelism (--sp"),
    second_step=(
        "qwen3",
        {},
        "--pp 2 --dp 2 --mtp-num-layers 1 --overlap-grad-reduce",
        "fails in its second step",
    ),
    slow=("qwen3", {}, "--tp 2 --timeout 0.001", "did not finish within"),
)
def test_a_model_that_cannot_run(model_type, changes, flags, cause, tmp_path, capfd):
    path = config_file(tmp_path, model_type)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_refused(capfd, cause, path, *flags.split())


def test_a_patch_that_only_passed_a_call_on_is_not_blamed(tmp_path, capfd):
    """mcore-bridge calls megatron-core 0.16's sparse attention with too few arguments."""
    path = config_file(tmp_path, "deepseek_v32")
    assert_refused(capfd, "'x' and 'qr' (core/transformer/attention.py:", path, "--dp", 2)


def test_json_says_why_nothing_was_judged(tmp_path, capfd):
    code, output, _ = run_check(capfd, tmp_path, "--tp", 2, "--json")
    found = json.loads(output)
    assert (code, found["schema_version"], found["verdict"]) == (2, 1, "not_judged")
    assert "No such file" in found["error"]


def test_a_failure_of_ours_is_not_taken_for_a_mismatch(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(host, "call", lambda *_: 1 / 0)
    assert_refused(capfd, "itself failed: ZeroDivisionError", config_file(tmp_path), "--tp", 2)


@parametrize(
    "encode",
    bom=lambda text: codecs.BOM_UTF8 + text.encode(),
    crlf=lambda text: text.replace("\n", "\r\n").encode(),
    utf16=lambda text: text.encode("utf-16"),
)
def test_a_file_saved_on_windows_reads_the_same(encode, tmp_path):
    path = config_file(tmp_path, note="größe")
    expected = read_config(str(path))
    path.write_bytes(encode(json.dumps(expected, indent=2, ensure_ascii=False)))
    assert read_config(str(tmp_path)) == expected
