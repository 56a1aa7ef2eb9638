"""Weights that a job starts from, in the place of gradients. And a job that asks for rsLoRA."""

import dataclasses
from typing import Any

from mcore_bridge import set_random_seed
from torch import Tensor

from .. import apply
from ..harness.jobs import run_on_layout, run_on_one_rank
from ..harness.language_model import add_lora
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..harness.weights import parameters_by_global_name
from .bridge import build_model, linear_layers, tiny_job
from .steps import compared, drawn
from .tiny import tiny_config

CLASSIFIER: dict[str, Any] = {
    "task_type": "seq_cls",
    "perform_initialization": False,
    "untie_embeddings_and_output_weights": True,
}


def new_adapter(layout: Layout, seed: int = 42, **options: Any) -> dict[str, Tensor]:
    set_random_seed(seed)
    model = build_model(tiny_config("qwen3_moe"), layout)
    add_lora(model, linear_layers(model), **options)
    return {n: p.detach() for n, p in parameters_by_global_name(model).items() if ".lora_A." in n}


def new_head(layout: Layout, seed: int = 42, labels: int = 2) -> dict[str, Tensor]:
    set_random_seed(seed)
    model = build_model(tiny_config("qwen3"), layout, num_labels=labels, **CLASSIFIER)
    return {"score": model.output_layer.weight.detach()}


def _with(patch: str, patches: Patches) -> Patches:
    """One rank draws as the patch has it, or as a fix does that `patches` puts into upstream."""

    def patching() -> None:
        if callable(patches):
            patches()
        apply(only=patch)

    return patching


def adapter(layout: Layout, patches: Patches) -> Run:
    on_one_rank = _with("lora_seed", patches)
    return compared(
        lambda: new_adapter(layout), lambda: new_adapter(Layout()), layout, patches, on_one_rank
    )


def head(layout: Layout, patches: Patches) -> Run:
    on_one_rank = _with("score_head_init", patches)
    return compared(
        lambda: {n: w.nan_to_num(1, 1, 1).clamp(-9, 9) for n, w in new_head(layout).items()},
        lambda: new_head(Layout()),
        layout,
        patches,
        on_one_rank,
    )


def saved_head(layout: Layout, patches: Patches) -> Run:
    config = tiny_config("qwen3")
    saved = drawn(1, config.hidden_size)

    def load() -> dict[str, Tensor]:
        model = build_model(config, layout, num_labels=1, **CLASSIFIER)
        model.config.bridge._set_weight(model.output_layer.weight, saved, "output_layer.weight")
        return {"score": model.output_layer.weight.detach()}

    return compared(load, lambda: {"score": saved}, layout, patches)


def rslora(layout: Layout, patches: Patches) -> Run:
    """It scales by alpha over the root of the rank, as plain LoRA with a larger alpha does."""
    plain = tiny_job("qwen3")

    def job(**options: Any) -> Any:
        def build(layout: Layout) -> Any:
            (model,) = plain.build(layout)
            return add_lora(model, linear_layers(model), **options)

        return dataclasses.replace(plain, build=build)

    reference = run_on_one_rank(job(lora_alpha=8 * 8**0.5))
    return run_on_layout(job(lora_alpha=8, use_rslora=True), layout, patches, reference)
