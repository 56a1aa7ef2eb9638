"""`mcore-gradfix selftest` on CPU ranks."""

import pytest
import torch

from mcore_gradfix import apply
from mcore_gradfix.rigs import single_layers
from mcore_gradfix.rigs.suites import Suite
from mcore_gradfix.selftest import plan, trial
from tests.docs.blocks import code_blocks, shows
from tests.forked import mcore_gradfix_command
from tests.support import ROOT, run_python

from .support import selftest, verdicts

QUICK = "label_smoothing_vocab"


def test_the_manuals_example_prints_what_it_shows():
    *_, (_, command), (_, excerpt) = code_blocks(ROOT / "docs" / "selftest.md")
    assert shows(mcore_gradfix_command(*command.split()[1:]), excerpt)


def test_json_has_each_kind_of_result_that_passes():
    torch.ones(512, 512).square().sum()  # starts threads, which a fork does not inherit
    report = selftest(f"{QUICK},mamba_packed_samples", "mtp_repeated_z_loss")
    assert verdicts(report) == {
        QUICK: "fixed",
        "mtp_repeated_z_loss": "not_run",
        "mamba_packed_samples": "no_fault",
    }
    assert (report["schema_version"], report["verdict"], report["tolerance"]) == (1, "passed", 1e-4)
    assert (report["hardware"]["device"], report["versions"]["megatron-core"]) == ("cpu", "0.16.1")
    fixed, not_run, *_ = report["cases"]
    assert fixed["off"]["error"] > 1e-2 > 1e-5 > fixed["on"]["error"]
    assert "cannot repeat an MTP layer" in not_run["why"] and not not_run["applies"]


def test_a_patch_that_does_not_mend_its_fault_fails_it(monkeypatch):
    monkeypatch.setattr(trial, "ALL_ON", {"skip": QUICK})
    printed = mcore_gradfix_command("selftest", QUICK, "strided_reduce", exit_code=1)
    assert "WRONG: logits has" in printed
    assert "Of 2: 1 fixed, 1 WRONG.\nNext " in printed
    assert printed.endswith(f"mcore-gradfix selftest --verbose {QUICK}\n")


def test_a_crash_that_only_the_patches_cause_fails_it(monkeypatch):
    monkeypatch.setattr(trial, "ALL_ON", lambda: apply(only="no such patch"))
    (case,) = selftest(QUICK, exit_code=1)["cases"]
    assert case["verdict"] == "wrong"
    assert "no such patch" in case["on"]["crash"]


def test_a_case_that_crashes_without_any_patch_keeps_it_from_passing(monkeypatch):
    monkeypatch.setattr(single_layers, "own_shard", lambda _: 1 / 0)
    report = selftest(QUICK, "mamba_packed_samples", exit_code=2)
    assert report["verdict"] == "not_judged"
    assert verdicts(report) == {QUICK: "not_run", "mamba_packed_samples": "no_fault"}
    assert report["cases"][0]["why"] == "ZeroDivisionError: division by zero"
    assert report["next_step"].endswith(f"--verbose {QUICK}")


@pytest.mark.parametrize(
    ("load", "why"),
    [
        (lambda *_: __import__("absent"), "cannot load the training stack: ModuleNotFoundError"),
        (lambda *_: __import__("os")._exit(7), "ended with code 7"),
    ],
    ids=["raises", "dies"],
)
def test_a_broken_stack_is_named(load, why, monkeypatch):
    monkeypatch.setattr(Suite, "load", load)
    assert why in selftest(QUICK, "--device", "cpu", exit_code=2)["cases"][0]["why"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["label_smoothing"], f"did you mean {QUICK}?"),
        (["zero2_running_sum"], "no case applies"),
        (["--device", "cuda"], "torch sees no such device"),
        (["--device", "npu"], "torch sees no such device"),
    ],
)
def test_what_cannot_run_is_refused(arguments, error):
    assert error in selftest(*arguments, exit_code=2)["error"]


def test_only_the_installed_packages_have_cases():
    assert {case.suite.name for case in plan.cases_for([])} == {
        "core",
        "engine",
        "bridge",
        "gemma4",
        "trainer",
    }


def test_without_torch_nothing_is_judged():
    code = "import sys; sys.modules['torch'] = None; from mcore_gradfix.cli import main\n"
    done = run_python(f"{code}sys.exit(main(['selftest']))", exit_code=2)
    assert "torch" in done.stderr and "Traceback" not in done.stderr
