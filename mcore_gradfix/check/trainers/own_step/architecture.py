"""Turn a `config.json` into the tiny config object that a backend builds from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from ....harness.batches import Batches
from ....harness.layout import Layout
from ....harness.trainer import Job
from ...inputs import fields as f
from ...inputs.layout import validate_split
from ...inputs.model_class import complete_config, instantiate, reading_the_config
from ...results import Change
from ...shrink.layers import shrink_layers
from ...shrink.towers import shrink_towers
from ...shrink.widths import shrink_widths
from .options import ModelOptions


@dataclass(frozen=True)
class Architecture:
    hf_config: Any
    config: f.Fields
    """The same, as plain data."""
    shrunk: tuple[Change, ...]
    left_out: tuple[str, ...]


class Backend(Protocol):
    """A module of `backends`."""

    PACKAGES: tuple[str, ...]

    def architecture(
        self, model: str, file: f.Fields, layout: Layout, options: ModelOptions, folder: Path
    ) -> Architecture:
        """Shrunk. `folder` is an empty one that outlives the check."""

    def megatron_fields(self, hf_config: Any) -> dict[str, Any]:
        """What it makes of the config."""

    def settable(self, hf_config: Any, given: Mapping[str, Any]) -> set[str]:
        """The names that `config` may have."""

    def job(
        self, hf_config: Any, options: ModelOptions | None, batches: Batches, **overrides: Any
    ) -> Job:
        """Without `options`, it is full fine-tuning of the plain loss."""

    def load_weights(self, chunks: list[Any], folder: Path) -> None:
        """From a checkpoint that transformers saved."""


def shrunk_architecture(
    model: str,
    file: f.Fields,
    layout: Layout,
    options: ModelOptions,
    folder: Path,
    with_towers: bool = False,
) -> Architecture:
    """`with_towers` is for a backend that builds them, although they do not run."""
    config, config_class = complete_config(model, file, options.trust_remote_code, folder)
    left_out = _left_out(config, has_class=config_class is not None)
    config.pop("quantization_config", None)

    text = f.language_side(config)
    validate_split(text, layout, options.edge_stages)
    with reading_the_config():
        new = shrink_layers(text, layout.pp * layout.vpp)
        new |= shrink_widths(text | new, layout, coarse=options.bf16)
        shrunk, real_width = f.changes_to(text, new), text["hidden_size"]
        text.update(new)
        if with_towers:
            shrink_towers(config, real_width)
        hf_config = instantiate(config_class, config)
    hf_config.name_or_path = str(folder)
    # Without its towers, mcore-bridge's Gemma 4 looks for these at the top.
    hf_config.hidden_size = text["hidden_size"]
    hf_config.dtype = torch.bfloat16 if options.bf16 else torch.float32
    return Architecture(hf_config, file | config, shrunk, left_out)


def _left_out(config: f.Fields, has_class: bool) -> tuple[str, ...]:
    text = f.language_side(config)
    conditions = {
        "vision and audio towers": text is not config,
        "quantization": "quantization_config" in config,
        "defaults that only the model's remote code sets (see trust-remote-code)": not has_class,
    }
    return tuple(what for what, holds in conditions.items() if holds)
