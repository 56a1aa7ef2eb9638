"""`check` on `swift sft` without DeepSpeed. Its trainer has a `compute_loss` of its own."""

import pytest

from .support import chat, checked, fixes_in, rows_in


@pytest.mark.parametrize(
    ("model", "flags", "fixes"),
    [
        ("QWEN3_8B", (), set()),
        ("QWEN3_8B", ("--label_smoothing_factor", "0.1"), {"trainer_loss_weight"}),
        (
            "QWEN3_MOE",
            ("--router_aux_loss_coef", "0.5", "--tuner_type", "full"),
            set(),
        ),
    ],
)
def test_it_is_right_with_the_patches(model, flags, fixes, models, tmp_path):
    paths = "--model", models(model), "--dataset", rows_in(tmp_path / "rows.jsonl", chat)
    words = (
        "swift",
        "sft",
        *paths,
        "--template",
        "qwen3",
        "--model_type",
        model.lower().removesuffix("_8b"),
        "--output_dir",
        tmp_path / "out",
        *flags,
    )
    report = checked("NPROC_PER_NODE=8", *words, updates=True)
    assert (fixes_in(report), len(report["updates"])) == (fixes, 5)
    assert not (tmp_path / "out").exists()
