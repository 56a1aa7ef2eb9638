"""What a check of a DeepSpeed config can be told."""

from dataclasses import dataclass

from ...options import BaseOptions, option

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
    driver: str | None = option(
        None, "What drives the engine. The config suggests one", choices=DRIVERS
    )
    unused_parameters: bool = option(
        False, "Some parameters take part in only some micro-batches", action="store_true"
    )
    ep: int = 1
    """Above 1, the model has DeepSpeed's MoE layer."""
