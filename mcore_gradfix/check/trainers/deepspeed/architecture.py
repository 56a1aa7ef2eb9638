"""Shrink the language side of a `config.json`, for transformers to build."""

from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
)

from ....harness.layout import Layout
from ...errors import CheckError
from ...inputs import fields as f
from ...inputs.model_class import reading_the_config
from ...results import Change
from ...shrink.layers import shrink_layers
from ...shrink.widths import shrink_widths

_EXPERT_WIDTH = 24  # torch's grouped matmul needs rows of a multiple of 16 bytes
_NOT_OF_THE_SHAPE = ("quantization_config", "auto_map", "dtype", "torch_dtype")


def tiny_architecture(file: f.Fields, layout: Layout) -> tuple[f.Fields, tuple[Change, ...]]:
    """The language side of a `config.json`, shrunk, with what was changed."""
    kind = file["model_type"]
    if kind not in CONFIG_MAPPING:
        raise CheckError(f"transformers does not know {kind!r:.60}; check without MODEL")
    with reading_the_config():
        config = AutoConfig.for_model(**file).get_text_config()
        text = {k: v for k, v in config.to_dict().items() if k not in _NOT_OF_THE_SHAPE}
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise CheckError(f"{kind!r} has no causal language model; check without MODEL")
        new = shrink_layers(text, 1)
        new |= shrink_widths(text | new, layout, coarse=True)
        new |= dict.fromkeys(f.sizes(text, f.EXPERT_WIDTH), _EXPERT_WIDTH)
    no_randomness = {key: 0.0 for key in text if key.endswith(("dropout", "pdrop", "jitter_noise"))}
    return text | new | no_randomness | {"pad_token_id": None}, f.changes_to(text, new)


def preload(architecture: Any) -> None:
    """Import the model's code, once and not in each rank."""
    MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[architecture["model_type"]]]
