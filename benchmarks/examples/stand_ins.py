"""Local folders with the names of the models and data sets that an example would download."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mcore_gradfix.rigs.architectures import full_size_config
from mcore_gradfix.rigs.model_folders import write_model_folder

from . import models

_NAME = re.compile(r"(?<![\w./:-])[\w-]+/[\w.-]+(?![\w/.-])")
_MODELS = {
    r"vl|llava|gemma-3|idefics|qwen3\.5": models.QWEN3_VL,
    r"A\d+B|oss|deepseek-v": models.QWEN3_MOE,
    r"llama": models.LLAMA,
    r"qwen|gemma|pythia|nemotron|aya|smol|gpt2|nomic": models.QWEN3_8B,
}
_MODEL_TYPES = {
    r"InternVL": "internvl_chat",
    r"Qwen3-Omni": "qwen3_omni_moe",
    r"Qwen2\.5-Omni": "qwen2_5_omni",
    r"Qwen3-VL-.*A\d+B": "qwen3_vl_moe",
    r"Qwen3-VL": "qwen3_vl",
    r"Qwen2\.5-VL": "qwen2_5_vl",
    r"Qwen3-Next": "qwen3_next",
    r"Qwen3\.5-.*A\d+B": "qwen3_5_moe",
    r"Qwen3\.5": "qwen3_5",
    r"Qwen3-.*A\d+B": "qwen3_moe",
    r"Qwen3": "qwen3",
    r"Qwen1\.5-MoE": "qwen2_moe",
    r"Qwen2": "qwen2",
    r"gpt-oss": "gpt_oss",
    r"Nemotron": "nemotron_h",
    r"Moonlight": "deepseek_v3",
    r"gemma-4": "gemma4",
    r"GLM-4\.6V-Flash": "glm4v",
    r"GLM-4\.6V": "glm4v_moe",
    r"GLM-4\.5": "glm4_moe",
    r"Llama-4": "llama4",
}
_REAL_SIZES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_hidden_layers": 48},
    "qwen3_vl_moe": {
        "text_config": {
            **full_size_config("qwen3_vl_moe")["text_config"],
            "num_experts": 128,
        }
    },
}
_PROCESSORS = {"gemma4": "Gemma4", "glm4v": "Glm46V", "glm4v_moe": "Glm46V"}
Row = dict[str, Any]


def _turn(role: str, text: str, has_image: bool = False) -> Row:
    parts = [{"type": "image", "text": None}] * (role == "user") + [{"type": "text", "text": text}]
    return {"role": role, "content": parts if has_image else text}


def _image() -> Any:
    from PIL import Image

    return Image.linear_gradient("L").resize((64, 64)).convert("RGB")


def _chat(question: str, answer: str, has_image: bool = False) -> list[Row]:
    return [_turn("user", question, has_image), _turn("assistant", answer, has_image)]


def _seen_pair(question: str, answer: str) -> Row:
    (prompt, chosen), (_, rejected) = _chat(question, answer, True), _chat(question, "No", True)
    return {"prompt": [prompt], "chosen": [chosen], "rejected": [rejected], "images": [_image()]}


_DATA: Mapping[str, Callable[[str, str], Row]] = {
    r"ultrafeedback_binarized|hh-rlhf": lambda q, a: {
        "chosen": _chat(q, a),
        "rejected": _chat(q, "No"),
    },
    r"kto-mix|turbo-helpfulness": lambda q, a: {
        "prompt": _chat(q, a)[:1],
        "completion": _chat(q, a)[1:],
        "label": len(a) % 2 == 0,
    },
    r"chatbot_arena|Multilingual-Thinking": lambda q, a: {"messages": _chat(q, a)},
    r"codeforces": lambda q, a: {"messages": _chat(q, a), "prompt": q},
    r"/tldr$|descriptiveness": lambda q, a: {"prompt": q, "completion": a},
    r"prm800k": lambda q, a: {"prompt": q, "completions": [a, "So"], "labels": [True, len(a) > 9]},
    r"NuminaMath": lambda q, a: {"problem": q, "solution": a, "messages": _chat(q, a)},
    r"gsm8k|rStar-Coder": lambda q, a: {"question": q, "answer": f"{a} #### 1"},
    r"multimodal-open-r1": lambda q, a: {"problem": q, "solution": a, "image": _image()},
    r"triple-preference": lambda q, a: {
        "prompt": _chat(q, a)[:1],
        "reference": _chat(q, f"{a}!")[1:],
        "chosen": _chat(q, a)[1:],
        "rejected": _chat(q, "No")[1:],
    },
    r"rlaif-v": _seen_pair,
    r"llava-instruct-mix": lambda q, a: {"messages": _chat(q, a, True), "images": [_image()]},
}
_CONFIGS = "---\nconfigs:\n" + "".join(
    f"- config_name: {name}\n  data_files:\n"
    + "".join(
        f"  - split: {s}\n    path: rows.parquet\n"
        for s in ("train", "test", "validation", "descriptiveness")
    )
    for name in ("default", "main", "seed_sft")
)


def put_beside(example: str, folder: Path) -> None:
    """For each name in the example's text."""
    from datasets import Dataset

    for name in {*_NAME.findall(example), "gpt2", "EleutherAI/pythia-160m"}:
        if (place := folder / name).exists() or (folder / name.partition("/")[0]).is_symlink():
            continue
        if make := next((each for key, each in _DATA.items() if re.search(key, name)), None):
            place.mkdir(parents=True)
            rows = [make(f"Question {n}?", answer) for n, answer in enumerate(20 * models.ANSWERS)]
            Dataset.from_list(rows).to_parquet(place / "rows.parquet")
            (place / "README.md").write_text(f"{_CONFIGS}---\n")
        elif config := next((c for key, c in _MODELS.items() if re.search(key, name, re.I)), None):
            models.model_folder(place, config)


def models_beside(example: str, folder: Path) -> None:
    """For each model that a `megatron` command names. It needs only their configs."""
    for name in re.findall(r"--(?:teacher_)?model +'?([\w-]+/[\w.-]+)'?\s", example):
        if kind := next((each for key, each in _MODEL_TYPES.items() if re.search(key, name)), None):
            place = write_model_folder(folder, kind, name, **_REAL_SIZES.get(kind, {}))
            if family := _PROCESSORS.get(kind):
                processor = {
                    "processor_class": f"{family}Processor",
                    "image_processor_type": f"{family}ImageProcessor",
                }
                (place / "preprocessor_config.json").write_text(json.dumps(processor))
