"""`check` on TRL's own command."""

import pytest

from .support import chat, checked, full, is_right, rows_in


def preference(question, answer):
    return {"prompt": question, "chosen": f" {answer}", "rejected": " I cannot say"}


def trl(kind, model, rows, tmp_path, *flags):
    data = rows_in(tmp_path / "data" / "train.jsonl", rows).parent
    paths = "--model_name_or_path", model, "--dataset_name", data, "--output_dir", tmp_path / "out"
    flags = "--gradient_accumulation_steps", "8", *flags
    return checked("trl", kind, *paths, *flags, updates=True)


@pytest.mark.parametrize(
    ("kind", "rows", "flags"),
    [
        full("sft", chat, ("--use_peft",)),
        full("dpo", preference, ()),
        full("reward", preference, ()),
        full(
            "grpo",
            lambda q, _: {"prompt": chat(q, "")["messages"][:1]},
            ("--reward_funcs", "think_format_reward"),
        ),
    ],
)
def test_its_trainers_are_not_affected(kind, rows, flags, models, tmp_path):
    report = trl(kind, models("QWEN3_8B"), rows, tmp_path, *flags)
    assert is_right(report, "unpatched")
    assert len(report["updates"]) == 5
    assert (report["layout"]["dp"], report["settings"]["trainer"].lower()) == (2, f"{kind}trainer")
    assert not (tmp_path / "out").exists()
