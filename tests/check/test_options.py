"""An option is declared once, and is then everywhere."""

import argparse
import dataclasses
import json

import pytest

from mcore_gradfix.check import Layout, check_model, flags
from mcore_gradfix.check.options import UNSET, declared, option
from mcore_gradfix.check.trainers import TRAINERS, own_step
from mcore_gradfix.check.trainers.own_step.options import ModelOptions
from mcore_gradfix.harness.trainer import Trainer
from tests.support import ROOT
from tools import check_options

from .inputs import config_file, run_check


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithMore(ModelOptions):
    micro_batches: int = option(4, "Of a step", goes_to="job", type=int, alias="micro_steps")
    check_for_nan_in_grad: bool = option(False, "Stop at a NaN", goes_to="ddp")
    softmax_scale: float = option(UNSET, "Of attention", goes_to="config", type=float)


NEW = {"micro_batches": 2, "check_for_nan_in_grad": True, "softmax_scale": 0.5}


@pytest.fixture
def declare(monkeypatch):
    """In place of an edit to `ModelOptions`."""
    for module in (own_step, own_step.flags, check_options):
        monkeypatch.setattr(module, "ModelOptions", WithMore)
    row = dataclasses.replace(own_step.SPEC, flags=[*own_step.FLAGS, *declared(WithMore)])
    monkeypatch.setattr(flags, "TRAINERS", [*TRAINERS[:-1], row])


def interpret(*words):
    flags.add_arguments(parser := argparse.ArgumentParser())
    return WithMore(**own_step.interpret(flags.given_in(parser.parse_args(words)))[2])


def test_a_new_option_has_a_flag_and_is_read_from_args_json(declare, tmp_path):
    words = "model --micro-batches 2 --check_for_nan_in_grad true --softmax-scale 0.5"
    saved = {"model": "model", "tensor_model_parallel_size": 1, "micro_steps": 2}
    saved |= {"check_for_nan_in_grad": True, "softmax_scale": 0.5}
    (tmp_path / "args.json").write_text(json.dumps(saved))
    for options in (interpret(*words.split()), interpret("--from-args", str(tmp_path))):
        assert {name: getattr(options, name) for name in NEW} == NEW


def test_a_new_keyword_reaches_the_step_and_the_report(declare, tmp_path, monkeypatch):
    step, seen = Trainer.step, tmp_path / "seen"

    def recording(trainer):
        owners = (trainer.job, trainer.ddp.ddp_config, trainer.model.config)
        with seen.open("a") as file:
            print([getattr(*pair) for pair in zip(owners, NEW, strict=True)], file=file)
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", recording)
    settings = check_model(config_file(tmp_path), Layout(dp=2), **NEW).settings
    assert set(seen.read_text().splitlines()) == {"[2, True, 0.5]"}
    assert (settings["micro_batches"], settings["check_for_nan_in_grad"]) == (2, True)
    assert settings["config"]["softmax_scale"] == 0.5


def test_a_new_option_is_in_the_help_and_the_docs(declare, capfd):
    assert "Stop at a NaN (default: off)" in " ".join(run_check(capfd, "--help")[1].split())
    assert "| `--micro-batches` | `micro_batches` | 4 | Of a step |" in check_options.table()


def test_the_docs_have_every_option():
    page = (ROOT / "docs" / "check.md").read_text()
    assert [each.name for each in declared(ModelOptions) if f"| `{each.name}` |" not in page] == []


@pytest.mark.full
def test_modules_to_save_are_trained_beside_lora(tmp_path, capfd):
    words = "--dp 2 --lora linear_qkv --modules-to-save final_layernorm,linear_proj --json"
    code, output, _ = run_check(capfd, config_file(tmp_path), *words.split())
    report = json.loads(output)
    saved = {row["name"] for row in report["gradients"] if "lora_" not in row["name"]}
    assert code == 0 and saved == {
        "final_layernorm.modules_to_save.weight",
        "layers.*.self_attention.linear_proj.modules_to_save.weight",
    }
    assert report["settings"]["modules_to_save"] == ["final_layernorm", "linear_proj"]
    assert report["settings"].keys() == {
        *("lora", "modules_to_save", "packed", "bf16", "patches", "config"),
        *("distributed_optimizer", "overlap_grad_reduce", "backend"),
    }
