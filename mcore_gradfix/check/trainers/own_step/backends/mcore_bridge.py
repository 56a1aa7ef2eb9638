"""mcore-bridge builds the model, and PEFT adapts it, as in ms-swift."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcore_bridge import ModelConfig, hf_to_mcore_config
from mcore_bridge.model.register import MODEL_MAPPING

from .....harness.batches import Batches
from .....harness.language_model import language_model_job
from .....harness.layout import Layout
from .....harness.trainer import Job
from .....patching.introspection import installed_version
from ....errors import UnreadableConfig
from ....inputs.fields import Fields
from ... import megatron
from ..architecture import Architecture, shrunk_architecture
from ..options import ModelOptions

PACKAGES = megatron.PACKAGES
_LIKE_ITS_PLAIN_GPT = ("mistral", "mixtral")


def model_types() -> list[str]:
    """Those that the installed mcore-bridge can build."""
    return sorted({name for meta in MODEL_MAPPING.values() for name in meta.model_types})


def architecture(
    model: str, file: Fields, layout: Layout, options: ModelOptions, folder: Path
) -> Architecture:
    model_type = file["model_type"]
    is_registered = model_type in model_types()
    if not is_registered and model_type not in _LIKE_ITS_PLAIN_GPT:
        raise UnreadableConfig(
            f"mcore-bridge {installed_version('mcore-bridge')} has no architecture "
            f"{model_type!r:.80}; it has {', '.join(model_types())}"
        )
    # mcore-bridge reads the file again, for `tie_word_embeddings`. No code lies beside this copy.
    (folder / "config.json").write_text(json.dumps(file), "utf-8")
    tiny = shrunk_architecture(model, file, layout, options, folder)
    if is_registered:
        return tiny
    plain = f"mcore-bridge cannot load {model_type}, so it is built as a plain GPT"
    return dataclasses.replace(tiny, left_out=(*tiny.left_out, plain))


def megatron_fields(hf_config: Any) -> dict[str, Any]:
    return dict(hf_to_mcore_config(hf_config))


def settable(hf_config: Any, given: Mapping[str, Any]) -> set[str]:
    return {field.name for field in dataclasses.fields(ModelConfig)}


def job(hf_config: Any, options: ModelOptions | None, batches: Batches, **overrides: Any) -> Job:
    lora, saved = (options.lora, options.modules_to_save) if options else (False, ())
    return language_model_job(hf_config, lora, modules_to_save=saved, batches=batches, **overrides)


def load_weights(chunks: list[Any], folder: Path) -> None:
    chunks[0].config.bridge.load_weights(chunks, str(folder))
