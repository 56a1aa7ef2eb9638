"""Write a shrunk model's folder: all that the trainer reads, but for the weights."""

import copy
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ....harness.layout import Layout
from ...errors import CheckError
from ...inputs import fields as f
from ...inputs.model import read_config
from ...inputs.model_class import complete_config, reading_the_config
from ...inputs.saved_run import SavedRun
from ...results import Change
from ...shrink.layers import shrink_layers
from ...shrink.tokenizer import write_tokenizer
from ...shrink.towers import shrink_towers
from ...shrink.widths import shrink_widths
from ..megatron.causes import in_the_stack
from .model_files import PROCESSOR_FILES

_TIED = "tie_word_embeddings"
_OF_A_CHECKPOINT = ("model_type", "template", "swift_version")
_QWEN_PROCESSORS = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"} | dict.fromkeys(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "Qwen3VL"
)


@dataclass(frozen=True)
class RealModel:
    name: str
    folder: Path
    config: f.Fields
    has_remote_code: bool

    @property
    def text(self) -> f.Fields:
        return f.language_side(self.config)

    @property
    def is_multimodal(self) -> bool:
        return self.text is not self.config


@dataclass(frozen=True)
class ShrunkModel:
    folder: Path
    shrunk: tuple[Change, ...]
    token_ids: Mapping[int, int]
    """Of the special tokens, by their real ones."""
    layers: int


def read_model(name: str, source: Path, trust_remote_code: bool, scratch: Path) -> RealModel:
    file = read_config(str(source / "config.json"))
    config, config_class = complete_config(str(source), file, trust_remote_code, scratch)
    if config_class is None:
        raise CheckError(
            in_the_stack(file)
            or f"transformers has no class for {file['model_type']!r:.60}, so ms-swift would run "
            "the model's own code. To allow that, put --trust-remote-code before the --"
        )
    if _TIED in file and _TIED not in f.language_side(file):
        # It is written out again, and mcore-bridge would prefer the language side's default.
        f.language_side(config)[_TIED] = file[_TIED]
    config["architectures"] = file.get("architectures")
    if not trust_remote_code:
        config.pop("auto_map", None)
    return RealModel(name, source, config, "auto_map" in file)


def write_tiny_model(
    model: RealModel,
    real: Layout,
    layout: Layout,
    stages: int,
    vocab_size: int,
    folder: Path,
    coarse: bool,
) -> ShrunkModel:
    """Its layers divide among `stages`."""
    folder.mkdir(parents=True)
    config = copy.deepcopy(model.config)
    config.pop("quantization_config", None)
    text = f.language_side(config)
    with reading_the_config():
        new = shrink_layers(text, stages)
        if 1 < (groups := text.get(f.KV_HEADS) or 1) < text[f.HEADS] and real.tp > 1:
            new[f.KV_HEADS] = 1 if groups < real.tp else layout.tp  # shared by ranks, or cut
        new |= shrink_widths(text | new, layout, coarse, vocab_size)
        new = {key: value for key, value in new.items() if not key.endswith("_token_id")}
        shrunk = f.changes_to(text, new)
        real_width = text["hidden_size"]
        text.update(new)
        shrunk += shrink_towers(config, real_width)
        token_ids = write_tokenizer(model.folder, config, folder)
    _write_json(folder / "config.json", config)

    code = model.folder.glob("*.py") if "auto_map" in config else ()
    for path in (*(model.folder / name for name in PROCESSOR_FILES), *code):
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    has_processor = any((folder / name).exists() for name in PROCESSOR_FILES[:2])
    if model.is_multimodal and not (has_processor or "auto_map" in config):
        _write_processor(model, folder)
    if config["model_type"] == "qwen2_5_omni":  # transformers insists on its speakers
        torch.save({}, folder / "spk_dict.pt")
    if (model.folder / "args.json").exists():  # ms-swift looks there for what a name does not say
        saved = SavedRun.read(model.folder).values
        _write_json(folder / "args.json", {key: saved.get(key) for key in _OF_A_CHECKPOINT})
    return ShrunkModel(folder, shrunk, token_ids, text[f.LAYERS])


def _write_processor(model: RealModel, folder: Path) -> None:
    if not (family := _QWEN_PROCESSORS.get(model.config["model_type"])):
        raise CheckError(
            f"{str(model.folder)!r} has no preprocessor_config.json. For a model with images, "
            "put the processor's and the tokenizer's JSON files beside config.json"
        )
    vision = model.config["vision_config"]
    settings = {
        "processor_class": f"{family}Processor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
    }
    _write_json(folder / "preprocessor_config.json", settings)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, default=str), "utf-8")
