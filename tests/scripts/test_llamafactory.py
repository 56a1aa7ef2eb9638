"""`check` on LLaMA-Factory's own command."""

import json

import pytest
from PIL import Image

from .support import checked, fixes_in, is_right, rows_in


def train(model, tmp_path, rows, columns, **settings):
    rows_in(tmp_path / "data" / "rows.jsonl", rows)
    info = {"rows": {"file_name": "rows.jsonl", "columns": {"prompt": "q", **columns}}}
    info["rows"]["ranking"] = "chosen" in columns
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(info))
    settings |= {
        "model_name_or_path": model,
        "dataset_dir": tmp_path / "data",
        "dataset": "rows",
        "do_train": True,
        "finetuning_type": "lora",
        "output_dir": tmp_path / "out",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
        "bf16": True,
    }
    (config := tmp_path / "job.yaml").write_text(
        "".join(f"{k}: {v}\n" for k, v in settings.items())
    )
    report = checked("llamafactory-cli", "train", config, updates=True)
    assert len(report["updates"]) == 5
    assert not (tmp_path / "out").exists()
    return report


@pytest.mark.parametrize(
    ("stage", "columns"), [("sft", {"response": "a"}), ("dpo", {"chosen": "a", "rejected": "q"})]
)
def test_text_is_not_affected(stage, columns, models, tmp_path):
    rows = lambda q, a: {"q": q, "a": a}  # noqa: E731
    report = train(
        models("QWEN3_8B"), tmp_path, rows, columns, stage=stage, template="qwen3_nothink"
    )
    assert is_right(report, "unpatched")


def test_with_images_a_step_is_a_mean_of_means(models, tmp_path):
    Image.effect_noise((64, 64), 50).convert("RGB").save(image := tmp_path / "image.png")
    report = train(
        models("QWEN3_VL"),
        tmp_path,
        lambda q, a: {"q": f"<image>{q}", "a": a, "images": [str(image)]},
        {"response": "a", "images": "images"},
        stage="sft",
        template="qwen3_vl_nothink",
    )
    assert fixes_in(report) == {"trainer_loss_weight"}
