"""What a check of a DeepSpeed config can be told. Importing this imports no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..options import BaseOptions

DRIVERS = {
    "trainer": "transformers' Trainer",
    "accelerate": "a loop under accelerate",
    "loop": "backward and step for each micro-batch",
    "prescaled": "a loop that passes scale_wrt_gas=False",
    "boundaries": "a loop that sets the accumulation boundary by hand",
    "several": "several backward calls before one step",
    "twice": "two backward calls for each micro-batch",
    "no_sync": "a loop under no_sync",
    "direct": "loss.backward() in place of the engine's",
    "pipeline": "the pipeline engine",
}


@dataclass(frozen=True, kw_only=True)
class DeepSpeedOptions(BaseOptions):
    driver: str | None = None
    """One of `DRIVERS`. By default the config tells."""
    unused_parameters: bool = False
    """Some parameters take part in only some micro-batches."""
    ep: int = 1
    """Above 1, the model has DeepSpeed's MoE layer."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Values by dotted name, such as `{"bf16.enabled": False}`. They hold over the file's."""
