"""`check --deepspeed` runs the config's own optimizer, and resumes it."""

import json
import shlex

import pytest

from tests.docs.blocks import code_blocks, shows
from tests.forked import mcore_gradfix_command
from tests.support import ROOT

pytestmark = pytest.mark.stack("deepspeed-0.20.4")

MUON, RESUMED = "examples/ds_muon.json", "update after a resume"
STATE = "optimizer's state after a resume"


def check(*settings, exit_code=0):
    flags = ["--json", "--deepspeed", MUON, *(f"--set={each}" for each in settings)]
    report = json.loads(mcore_gradfix_command("check", *flags, exit_code=exit_code))
    return report, {row["name"]: row for row in report["updates"]}


def test_the_manuals_example_prints_what_it_shows():
    (_, command), (_, excerpt) = code_blocks(ROOT / "docs" / "deepspeed.md")[2:4]
    assert shows(mcore_gradfix_command(*shlex.split(command)[1:]), excerpt)


@pytest.mark.full
def test_adams_first_update_without_zero_is_found_and_mended():
    _, rows = check("optimizer.type=AdamW", "zero_optimization.stage=0")
    assert rows["update by Adam"]["unpatched"]["ratio"] == pytest.approx(0.744, abs=0.005)
    assert [each["patch"] for each in rows["update by Adam"]["fixes"]] == ["zero0_dummy_step"]


def loading(monkeypatch, load):
    from deepspeed import DeepSpeedEngine

    theirs = DeepSpeedEngine.load_checkpoint
    monkeypatch.setattr(DeepSpeedEngine, "load_checkpoint", lambda *args: load(theirs, *args))


def test_a_resume_that_loses_the_optimizers_state_fails_the_check(monkeypatch):
    loading(monkeypatch, lambda theirs, *args: theirs(*args, load_optimizer_states=False))
    _, rows = check("optimizer.type=AdamW", exit_code=1)
    assert [name for name, row in rows.items() if row["patched"]["diagnosis"]] == [STATE, RESUMED]


@pytest.mark.full
def test_a_resume_that_crashes_is_not_a_pass(monkeypatch):
    loading(monkeypatch, lambda *_: 1 / 0)
    report, rows = check("optimizer.type=AdamW", exit_code=2)
    assert RESUMED not in rows
    assert "ZeroDivisionError" in report["unjudged"][0]["what"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "patch"),
    [
        (["tensor_parallel.autotp_size=2", "gradient_clipping=0"], "muon_autotp"),
        (["bf16.enabled=false", "fp16.enabled=true", "gradient_clipping=0"], "muon_loss_scale"),
        (["zero_optimization.offload_optimizer.device=cpu"], "muon_clip_order"),
    ],
)
def test_each_fault_of_muon_is_named(settings, patch):
    _, rows = check(*settings)
    assert patch in [each["patch"] for each in rows["update by Muon"]["fixes"]]


@pytest.mark.full
def test_an_optimizer_that_cannot_run_is_not_a_pass():
    report, _ = check("optimizer.type=Lamb", exit_code=2)
    assert "the update by Lamb" in report["error"]


@pytest.mark.full
def test_zero_plus_plus_runs_in_two_groups():
    zero = "zero_optimization"
    report, _ = check(
        "optimizer.type=AdamW", f"{zero}.stage=3", f"{zero}.zero_hpz_partition_size=8"
    )
    assert (report["layout"]["dp"], len(report["updates"])) == (4, 5)
