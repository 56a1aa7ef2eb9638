"""A tiny causal language model of transformers, with random weights and tokens."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)

from ...harness.accelerator import on_device
from ...harness.layout import Layout
from ..configs import fields as f
from ..configs.layers import shrink_layers
from ..configs.widths import shrink_widths
from ..errors import CheckError, first_line
from ..limits import memory_limit
from ..report import Change
from .job import Job, Place

_LENGTH = 12
_EXPERT_WIDTH = 24  # torch's grouped matmul needs rows of a multiple of 16 bytes
_NOT_OF_THE_SHAPE = ("quantization_config", "auto_map", "dtype", "torch_dtype")


def tiny_architecture(file: f.Fields, layout: Layout) -> tuple[f.Fields, tuple[Change, ...]]:
    """The language side of a `config.json`, shrunk, with what was changed."""
    kind = file["model_type"]
    if kind not in CONFIG_MAPPING:
        raise CheckError(f"transformers does not know {kind!r:.60}; check without MODEL")
    try:
        with memory_limit(1, "the config"):
            config = AutoConfig.for_model(**file).get_text_config()
            text = {k: v for k, v in config.to_dict().items() if k not in _NOT_OF_THE_SHAPE}
            if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
                raise CheckError(f"{kind!r} has no causal language model; check without MODEL")
            new = shrink_layers(text, 1)
            new |= shrink_widths(text | new, layout, coarse=True)
            new |= dict.fromkeys(f.sizes(text, f.EXPERT_WIDTH), _EXPERT_WIDTH)
    except CheckError:
        raise
    except Exception as error:  # a config class can raise anything
        raise CheckError(
            f"cannot shrink {kind!r}: {first_line(error)}; check without MODEL"
        ) from error
    shrunk = tuple(Change(k, text[k], v) for k, v in new.items() if k in text and text[k] != v)
    no_randomness = {key: 0.0 for key in text if key.endswith(("dropout", "pdrop", "jitter_noise"))}
    return text | new | no_randomness | {"pad_token_id": None}, shrunk


def preload(job: Job) -> None:
    """Import the model's code."""
    assert job.architecture is not None
    MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[job.architecture["model_type"]]]


class LanguageModel:
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        self._config = AutoConfig.for_model(**architecture)

    def build(self, replica: int | None) -> nn.Module:
        torch.manual_seed(0)
        model: nn.Module = AutoModelForCausalLM.from_config(self._config, dtype=torch.float32)
        return model.train()

    def loss(self, call: Callable[..., Any], model: Any, place: Place) -> Tensor:
        generator = torch.Generator().manual_seed(place.seed)
        tokens = torch.randint(self._config.vocab_size, (1, _LENGTH), generator=generator)
        tokens = on_device(tokens)
        loss: Tensor = call(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss * place.weight

    def name_in_whole(self, name: str, replica: int) -> str:
        return name
