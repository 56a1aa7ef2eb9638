"""A checkpoint that transformers saved, loaded by mcore-bridge: the logits of the two."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..harness.weights import load_shards, random_weight, random_weights
from .bridge import build_model, shrunk_config
from .runner import new_folder
from .steps import compared

TOKENS = torch.arange(20, 28)[None]


def saved_by_transformers(config: Any, folder: Path, zero: str | None = None) -> Tensor:
    """Returns its logits. Weights that have `zero` in their name are."""
    kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
    auto = getattr(transformers, f"AutoModelFor{kind}")
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        parameter.data = random_weight(name, parameter) * (not zero or zero not in name)
    model.save_pretrained(folder)
    logits: Tensor = model(input_ids=TOKENS, use_cache=False).logits.detach()
    return logits


def loaded(config: Any, folder: Path, layout: Layout) -> Any:
    model = build_model(config, layout).eval()
    load_shards(model, random_weights(model, salt="before loading"))
    model.config.bridge.load_weights([model], str(folder))
    return model


def logits_of(model: Any) -> Tensor:
    axes = (3,) if model.config.position_embedding_type == "mrope" else ()
    positions = torch.arange(TOKENS.shape[1]).expand(*axes, 1, -1)
    inputs = on_device({"input_ids": TOKENS, "position_ids": positions})
    logits: Tensor = model(**inputs, attention_mask=None)
    return logits.detach()


def run(
    layout: Layout,
    patches: Patches,
    model_type: str,
    zero: str | None = None,
    with_saved_config: bool = False,
    **fields: Any,
) -> Run:
    """Otherwise mcore-bridge reads the config as it is published."""
    config, folder = tiny(model_type, **fields), new_folder()
    if with_saved_config:
        (config := copy.deepcopy(config)).name_or_path = str(folder)
    return compared(
        lambda: {"logits": logits_of(loaded(config, folder, layout))},
        lambda: {"logits": saved_by_transformers(config, folder, zero)},
        layout,
        patches,
    )


@functools.cache
def tiny(model_type: str, **fields: Any) -> Any:
    config = shrunk_config(model_type, Layout(), **fields)
    if vision := getattr(config, "vision_config", None):  # it never runs, but is built and saved
        vision.update({"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16})
        vision.update({"deepstack_visual_indexes": [], "out_hidden_size": 16})
    return config
