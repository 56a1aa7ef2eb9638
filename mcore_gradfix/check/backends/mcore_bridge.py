"""mcore-bridge builds the model, and PEFT adapts it, as in ms-swift."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcore_bridge import ModelConfig, hf_to_mcore_config

from ...harness.batches import Batches
from ...harness.language_model import language_model_job
from ...harness.trainer import Job
from ..configs.architecture import tiny_architecture
from ..options import Options

architecture = tiny_architecture


def megatron_fields(hf_config: Any) -> dict[str, Any]:
    return dict(hf_to_mcore_config(hf_config))


def settable(hf_config: Any, given: Mapping[str, Any]) -> set[str]:
    return {field.name for field in dataclasses.fields(ModelConfig)}


def job(hf_config: Any, options: Options | None, batches: Batches, **overrides: Any) -> Job:
    lora, saved = (options.lora, options.modules_to_save) if options else (False, ())
    return language_model_job(hf_config, lora, modules_to_save=saved, batches=batches, **overrides)


def load_weights(chunks: list[Any], folder: Path) -> None:
    chunks[0].config.bridge.load_weights(chunks, str(folder))
