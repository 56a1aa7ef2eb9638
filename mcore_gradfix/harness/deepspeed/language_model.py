"""A tiny causal language model of transformers, with random weights and tokens."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
)

from ..accelerator import on_device
from .job import Place

_LENGTH = 12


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
