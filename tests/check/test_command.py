"""`mcore-gradfix check`, as a user runs it."""

import contextlib
import http.server
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from mcore_gradfix import cli
from mcore_gradfix.check import Layout, check_model
from tests.forked import forked
from tests.released_interface import example_report
from tests.support import ROOT, run, run_python

from .inputs import config_file, fixes, parametrize, row, run_check

COMMAND = (sys.executable, "-m", "mcore_gradfix", "check")


def test_each_fault_has_its_factor_its_diagnosis_and_its_patch():
    report = example_report()
    norm = row(report, "in_proj.layer_norm_weight")
    assert (norm.unpatched.ratio, norm.patched.ratio) == pytest.approx((2, 1), rel=1e-4)
    assert fixes(norm) == {"gdn_tp_average": "counted TP times"}
    assert fixes(report.grad_norm) == {
        "gdn_tp_average": "follows from the gradients",
        "grad_norm_shards": "leaves shards out",
    }
    text = str(report)
    assert "counted TP times: fixed by gdn_tp_average" in text
    assert "hidden_size=4096->32" in text and "FP8" in text and "vision" in text
    assert report.ok and "NO PATCH" not in text
    assert "\nAFFECTED, AND FIXED BY THE PATCHES" in text
    assert "Harm      A factor on some parameters (gdn_tp_average). Adam cancels" in text
    assert json.loads(report.to_json())["harms"] == ["A factor on some parameters", "A wrong norm"]
    assert text.endswith(" import mcore_gradfix; mcore_gradfix.apply()")


def test_a_row_that_is_still_wrong_is_not_called_fixed(tmp_path):
    path, patches = config_file(tmp_path, "qwen3_5"), {"skip": "gdn_tp_average"}
    text = str(check_model(path, Layout(tp=2, sp=True), patches=patches))
    assert "follows from the gradients: NOT FIXED, though closer with grad_norm_shards" in text
    assert "counted TP times: NOT FIXED\n" in text and "fixed by" not in text


@parametrize(
    ("flags", "code", "verdict"),
    unpatched=("--tensor-model-parallel-size 2 --unpatched", 1, "AFFECTED, AND FIXED"),
    sound=("--data_parallel_size 2 --unpatched --overlap-grad-reduce", 0, "NOT AFFECTED"),
    pipeline=("--pp 2 --vpp 2 --lora --unpatched", 0, "NOT AFFECTED"),
    tied_with_mtp=("--pp 2 --mtp-num-layers 1 --no-packed", 0, "NOT AFFECTED"),
    context=("--cp 2 --bf16", 0, "NOT AFFECTED"),
)
def test_exit_codes(flags, code, verdict, tmp_path, capfd):
    found, output, errors = run_check(capfd, config_file(tmp_path), *flags.split())
    assert (found, errors) == (code, "")
    assert f"\n{verdict}" in output


@pytest.mark.full
def test_a_fault_in_loading_is_looked_for_unasked(tmp_path):
    report = check_model(config_file(tmp_path, "ernie4_5_moe"), Layout(ep=2, dp=2), unpatched=True)
    assert report.verdict == "differs"
    assert "ernie_router_bias" in {p for each in report.against_transformers for p in fixes(each)}


@pytest.mark.full
def test_experts_in_bf16_are_not_judged_in_full(tmp_path, capfd):
    path = config_file(tmp_path, "qwen3_moe")
    code, output, _ = run_check(capfd, path, "--ep", 2, "--bf16", "--json")
    found = json.loads(output)
    assert (code, found["verdict"], bool(found["gradients"])) == (2, "not_judged", True)
    assert "top-k" in found["error"] and "without --bf16" in found["next_step"]


@pytest.mark.full
def test_bf16_still_shows_a_doubled_gradient_in_gated_delta_net(tmp_path):
    report = check_model(config_file(tmp_path, "qwen3_5"), Layout(tp=2, sp=True), bf16=True)
    assert fixes(row(report, "in_proj.layer_norm_weight")) == {"gdn_tp_average": "counted TP times"}
    assert report.ok and not any("rounding:" in line for line in report.left_out)


@pytest.mark.full
def test_experts_are_folded_and_their_missing_reduction_is_named(tmp_path):
    patches = {"skip": ["moe_aux_loss_tokens", "moe_z_loss_tokens", "grad_norm_shards"]}
    no_losses = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    path = config_file(tmp_path, "qwen3_moe")
    report = check_model(path, Layout(tp=2, sp=True), config=no_losses, patches=patches)
    experts = row(report, "layers.*.mlp.experts.linear_fc1.weight*")
    assert experts.tensors == 8
    assert fixes(experts) == {"expert_dp_group": "never reduced across TP"}
    assert not experts.unpatched.replicas_agree and experts.patched.replicas_agree


@pytest.mark.full
def test_auxiliary_losses_are_on_so_that_their_faults_show(tmp_path):
    report = check_model(config_file(tmp_path, "qwen3_moe"), Layout(cp=2))
    assert set(fixes(row(report, "router.weight"))) == {"moe_aux_loss_tokens", "moe_z_loss_tokens"}
    assert report.ok


@pytest.mark.full  # the catalogue has these faults too
def test_their_patches_are_named_under_lora_too_where_the_router_is_frozen(tmp_path):
    report = check_model(config_file(tmp_path, "qwen3_moe"), Layout(cp=2), lora=True)
    named = {patch for found in report.rows for patch in fixes(found)}
    assert named == {"moe_aux_loss_tokens", "moe_z_loss_tokens"}


@pytest.mark.full
def test_against_transformers_sees_a_backward_that_is_wrong_on_one_rank(tmp_path, monkeypatch):
    extension = sys.modules["transformer_engine_torch"]
    backward = extension.rmsnorm_bwd

    def halved(*arguments):
        grad_input, grad_weight = backward(*arguments)
        return grad_input, grad_weight / 2

    monkeypatch.setattr(extension, "rmsnorm_bwd", halved)
    report = check_model(config_file(tmp_path), Layout(dp=2), against="transformers")
    assert all(found.patched.ok for found in report.gradients)
    wrong = report.wrong_rows("patched")
    assert wrong and all("norm" in found.name for found in wrong)
    assert "DIFFERS FROM TRANSFORMERS" in str(report)


def in_a_hostile_folder(tmp_path):
    folder = tmp_path / "a\x1b[2J\nNOT AFFECTED $(b)"
    folder.mkdir()
    return str(config_file(folder))


def test_a_skipped_patch_leaves_its_fault_and_a_name_cannot_forge_the_verdict(tmp_path, capfd):
    path = in_a_hostile_folder(tmp_path)
    code, text, errors = run_check(capfd, path, "--tp", 2, "--skip", "grad_norm_shards")
    assert (code, errors) == (1, "")
    assert "\nAFFECTED, AND NOT FIXED" in text
    assert "\x1b" not in text and "\nNOT AFFECTED" not in text


@pytest.mark.full
def test_json_and_progress_with_the_variable_set_and_nothing_left_behind(tmp_path):
    """From a cold start."""
    arguments = [in_a_hostile_folder(tmp_path), "--tp", "2", "--json"]
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    home.mkdir(), scratch.mkdir()
    variables = {"MCORE_GRADFIX": "1", "HOME": str(home), "TMPDIR": str(scratch)}
    terminal, errors = pty.openpty()
    done = subprocess.run(
        [*COMMAND, *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=errors,
        timeout=200,
        check=True,
    )
    assert b"TP=2, unpatched" in os.read(terminal, 10_000)
    found = json.loads(done.stdout)
    assert (found["schema_version"], found["verdict"]) == (1, "matches")
    assert shlex.split(found["command"])[2:] == arguments
    assert found["grad_norm"]["unpatched"]["ratio"] < 0.99  # the variable did not patch that run
    assert set(found) == {
        *("unjudged", "ignored_settings", "harms", "next_step", "own_layers", "updates"),
        *("schema_version", "verdict", "model", "model_type", "layout", "settings", "versions"),
        *("judged", "loss", "grad_norm", "gradients", "against_transformers", "crash"),
        *("shrunk", "left_out", "warnings", "command", "real_layout", "changed", "shares"),
    }
    assert set(found["loss"]) == {"name", "tensors", "unpatched", "patched", "fixes"}
    assert set(found["loss"]["patched"]) == {
        *("ratio", "error", "tolerance", "tensor", "rank"),
        *("wrong_tensors", "replicas_agree", "diagnosis"),
    }
    assert not [path for place in (home, scratch) for path in place.rglob("*") if path.is_file()]


def test_the_command_to_repeat_has_the_variables_that_chose_the_patches(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("MCORE_GRADFIX_SKIP", "grad_norm_shards")
    code, text, _ = run_check(capfd, config_file(tmp_path), "--tp", 2)
    assert code == 1 and "MCORE_GRADFIX_SKIP=grad_norm_shards mcore-gradfix check /" in text


def children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("ending", ["SIGINT", "SIGHUP", "SIGKILL"])
def test_no_signal_leaves_a_process_or_a_folder(ending, tmp_path, capfd, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with forked(lambda: cli.main(["check", str(config_file(tmp_path)), "--tp", "4"])) as process:
        wait_until(lambda: len(children(process.pid)) > 4)  # the ranks, and one that cleans up
        started = children(process.pid)
        assert [*scratch.iterdir()]
        os.kill(process.pid, signal.Signals[ending])
        process.join(30)
    if ending != "SIGKILL":
        assert (process.exitcode, capfd.readouterr().err) == (130, "mcore-gradfix: interrupted\n")
    wait_until(lambda: not any(map(is_running, started)) and not [*scratch.iterdir()])


def test_killing_a_caller_ends_the_interpreter_that_runs_its_check(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    path = str(config_file(tmp_path))
    code = f"from mcore_gradfix.check import *; check_model({path!r}, Layout(tp=2))"
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as caller:
        wait_until(lambda: len(children(caller.pid)) == 2)
        started = children(caller.pid)
        time.sleep(1)
        caller.kill()
    wait_until(lambda: not any(map(is_running, started)) and not [*scratch.iterdir()], seconds=5)


def test_a_missing_dependency_is_named(tmp_path):
    arguments = ["check", str(config_file(tmp_path)), "--tp", "2"]
    code = f"""
import sys
sys.modules["torch"] = None
from mcore_gradfix.cli import main
sys.exit(main({arguments!r}))
"""
    errors = run_python(code, exit_code=2).stderr
    assert "needs 'torch'" in errors and errors.count("\n") == 1


@contextlib.contextmanager
def hub(files):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.send_header("Content-Length", len(files.get(self.path, b"")))
            self.send_header("ETag", '"0"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@parametrize(
    ("model", "cause"),
    found=("team/small", "has no model_type"),
    absent=("team/absent", "the Hugging Face Hub gave no config.json"),
    large=("team/large", "is over 10 MB"),
)
def test_a_hub_id_fetches_the_config_alone(model, cause, tmp_path):
    place = "/team/{}/resolve/main/config.json".format
    with hub({place("small"): b"{}", place("large"): b" " * 10_000_001}) as (address, asked):
        variables = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        variables |= {"PATH": os.environ["PATH"], "HF_HUB_DISABLE_TELEMETRY": "1"}
        assert (
            cause in run(*COMMAND, model, "--tp", "2", env=variables, exit_code=2, cwd=ROOT).stderr
        )
    assert set(asked) == {f"/{model}/resolve/main/config.json"}
    assert not [*tmp_path.rglob("config.json")]
