"""An option is declared once, and is then everywhere."""

import dataclasses
import json

import pytest

from mcore_gradfix.check import Layout, api, check_model, flags
from mcore_gradfix.check.declaration import UNSET, declared, option
from mcore_gradfix.check.options import Options
from mcore_gradfix.harness.trainer import Trainer
from tests.support import ROOT
from tools import check_options

from .inputs import config_file, parametrize, run_check


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithMore(Options):
    micro_batches: int = option(4, "Of a step", goes_to="job", type=int, alias="micro_steps")
    check_for_nan_in_grad: bool = option(False, "Stop at a NaN", goes_to="ddp")
    softmax_scale: float = option(UNSET, "Of attention", goes_to="config", type=float)


NEW = {"micro_batches": 6, "check_for_nan_in_grad": True, "softmax_scale": 0.5}


@pytest.fixture
def declare(monkeypatch):
    """In place of an edit to `Options`."""
    for module in (api, flags, check_options):
        monkeypatch.setattr(module, "Options", WithMore)


def by_keywords(folder, capfd):
    return json.loads(check_model(folder, Layout(dp=2), **NEW).to_json())


def by_flags(folder, capfd):
    words = "--dp 2 --json --micro-batches 6 --check_for_nan_in_grad true --softmax-scale 0.5"
    return json.loads(run_check(capfd, folder, *words.split())[1])


def by_args_json(folder, capfd):
    saved = {"tensor_model_parallel_size": 1, "data_parallel_size": 2, "micro_steps": 6}
    saved |= {"check_for_nan_in_grad": True, "softmax_scale": 0.5}
    (folder / "args.json").write_text(json.dumps(saved))
    return json.loads(run_check(capfd, "--from-args", folder, "--json")[1])


@parametrize("ask", keywords=by_keywords, flags=by_flags, args_json=by_args_json)
def test_a_new_option_reaches_the_step_and_the_report(ask, declare, tmp_path, capfd, monkeypatch):
    step, seen = Trainer.step, tmp_path / "seen"

    def recording(trainer):
        owners = (trainer.job, trainer.ddp.ddp_config, trainer.model.config)
        with seen.open("a") as file:
            print([getattr(*pair) for pair in zip(owners, NEW, strict=True)], file=file)
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", recording)
    settings = ask(config_file(tmp_path).parent, capfd)["settings"]
    assert set(seen.read_text().splitlines()) == {"[6, True, 0.5]"}
    assert (settings["micro_batches"], settings["check_for_nan_in_grad"]) == (6, True)
    assert settings["config"]["softmax_scale"] == 0.5


def test_a_new_option_is_in_the_help_and_the_docs(declare, capfd):
    assert "Stop at a NaN (default: off)" in " ".join(run_check(capfd, "--help")[1].split())
    assert "| `--micro-batches` | `micro_batches` | 4 | Of a step |" in check_options.table()


def test_the_docs_have_every_option():
    page = (ROOT / "docs" / "check.md").read_text()
    assert [each.name for each in declared(Options) if f"| `{each.name}` |" not in page] == []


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
        *("distributed_optimizer", "overlap_grad_reduce"),
    }
