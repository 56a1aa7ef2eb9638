"""Folders of full-size models as `check -- COMMAND` reads them: all but the weights."""

import json
from pathlib import Path
from typing import Any

from .architectures import full_size_config

NAMES = {
    "glm4_moe": "GLM-4.5-Air",
    "qwen3": "Qwen3-8B",
    "qwen3_moe": "Qwen3-30B-A3B",
    "qwen3_next": "Qwen3-Next-80B-A3B-Instruct",
    "qwen3_5": "Qwen3.5-4B",
    "qwen3_vl": "Qwen3-VL-8B-Instruct",
    "qwen2_5_vl": "Qwen2.5-VL-7B-Instruct",
    "qwen3_omni_moe": "Qwen3-Omni-30B-A3B-Instruct",
}
"""ms-swift chooses a template by the folder's name."""

_OMNI_TOKENS = {
    "vision_bos_token": ("<|vision_start|>", 151652),
    "vision_eos_token": ("<|vision_end|>", 151653),
    "image_token": ("<|image_pad|>", 151655),
    "video_token": ("<|video_pad|>", 151656),
    "audio_bos_token": ("<|audio_start|>", 151669),
    "audio_eos_token": ("<|audio_end|>", 151670),
    "audio_token": ("<|audio_pad|>", 151675),
}
_OMNI_IDS = {
    "vision_start_token_id": 151652,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "audio_start_token_id": 151669,
    "audio_token_id": 151675,
}
_OMNI_FILES: dict[str, Any] = {
    "tokenizer_config.json": {
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "extra_special_tokens": {name: text for name, (text, _) in _OMNI_TOKENS.items()},
        "added_tokens_decoder": {n: {"content": text} for text, n in _OMNI_TOKENS.values()},
    },
    "preprocessor_config.json": {
        "processor_class": "Qwen3OmniMoeProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "patch_size": 16,
    },
}


def write_model_folder(parent: Path, model_type: str, name: str = "", **changes: Any) -> Path:
    (folder := parent / (name or NAMES[model_type])).mkdir(exist_ok=True, parents=True)
    config, files = full_size_config(model_type) | changes, {}
    if model_type == "qwen3_omni_moe":
        config["thinker_config"] |= _OMNI_IDS
        files = _OMNI_FILES
    for file, content in {"config.json": config, **files}.items():
        (folder / file).write_text(json.dumps(content), "utf-8")
    return folder
