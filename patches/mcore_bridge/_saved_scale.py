"""Which scale a saved adapter was trained with, when its config says rsLoRA.

Without `lora_options`, an adapter is trained with alpha / r whatever its config says. What we save
tells the truth. Any other adapter is judged by where it came from.
"""

import json
from pathlib import Path
from typing import Any

from mcore_gradfix.patching.releases import is_older

from . import _lora

NOTE = "mcore_gradfix.json"
_IGNORED_FROM_PEFT = "0.19"
_SIGMAS = 6


def _read(file: Path) -> dict[str, Any]:
    found = json.loads(file.read_bytes()) if file.is_file() else {}
    return found if isinstance(found, dict) else {}


def write(folder: str, has_rslora: bool) -> None:
    Path(folder, NOTE).write_text(json.dumps({"trained_with_rslora": has_rslora}) + "\n")


def was_trained_with_rslora(folder: Path, model: Any, adapter: str) -> bool:
    """`model` has the adapter's weights by now."""
    if isinstance(told := _read(folder / NOTE).get("trained_with_rslora"), bool):
        return told
    config, job = _read(folder / "adapter_config.json"), _read(folder / "args.json")
    if not job.get("use_rslora", True) or not config.get("use_rslora", True):
        return True  # it is this job that asks for another scale
    is_of_megatron = "tensor_model_parallel_size" in job or any(folder.glob("iter_*"))
    if not is_of_megatron or is_older(str(config.get("peft_version")), _IGNORED_FROM_PEFT):
        return True
    return _started_from_our_draw(model, adapter)


def _started_from_our_draw(model: Any, adapter: str) -> bool:
    """`lora_seed` came with `lora_options`, and `lora_A` keeps a trace of how it started.

    With any other start, the products below sum to zero, give or take the root of their squares.
    """
    total = squares = 0.0
    for weight, drawn in _lora.draws(model, adapter, is_gaussian=False):
        products = weight.detach().cpu().float() * drawn
        total, squares = total + float(products.sum()), squares + float(products.square().sum())
    return bool(total > _SIGMAS * squares**0.5)
