"""DeepSpeed under `Trainer`, with both sets of patches."""

import json

import pytest

from .support import checked, fixes_in, full


@pytest.mark.parametrize("stage", [3, full(2), full(1)])
def test_a_balancing_loss_is_mended_once(stage, command):
    config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": "auto"}}
    settings = json.dumps({"deepspeed": config})
    words = command("--balance", "--settings", settings, model="QWEN3_MOE")
    report = checked("deepspeed", "--num_gpus", "8", *words)
    assert report["settings"]["sharding"] == f"ZeRO-{stage}"
    assert "trainer_loss_weight" in fixes_in(report)


@pytest.mark.full
def test_the_configs_muon_is_run_and_resumed(command):
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "Muon", "params": {}}}
    words = command("--settings", json.dumps({"deepspeed": config}))
    report = checked("deepspeed", "--num_gpus", "8", *words, updates=True)
    fixes = {row["name"]: [fix["patch"] for fix in row["fixes"]] for row in report["updates"]}
    assert (fixes["update by Muon"], fixes["update after a resume"]) == (["muon_clip_order"], [])
