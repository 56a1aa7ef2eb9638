"""A job that trains a Hugging Face architecture through mcore-bridge, as ms-swift does."""

from typing import Any

import peft
import torch
from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config
from megatron.core.extensions.transformer_engine import (
    TEGroupedLinear,
    TELayerNormColumnParallelLinear,
    TELinear,
)
from torch import Tensor, nn

from .layout import Layout
from .step import Job

_SEQUENCES, _LENGTH = 2, 16


def language_model_job(hf_config: Any, lora: bool = False, **overrides: Any) -> Job:
    """Full fine-tuning, or LoRA on every linear layer. `overrides` go to the Megatron config."""

    def build(layout: Layout) -> Any:
        model = build_model(hf_config, layout, **overrides)
        return add_lora(model, linear_layers(model)) if lora else model

    def token_losses(model: Any, number: int) -> Tensor:
        tokens, labels, counted = micro_batch(hf_config.get_text_config().vocab_size, number)
        positions = torch.arange(_LENGTH).expand(_SEQUENCES, -1)
        losses: Tensor = model(tokens, positions, attention_mask=None, labels=labels)
        return losses[counted]

    return Job(build, token_losses)


def micro_batch(vocab_size: int, number: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, labels and an uneven mask of the positions that count: an even one hides faults."""
    generator = torch.Generator().manual_seed(number)
    text = torch.randint(vocab_size, (_SEQUENCES, _LENGTH + 1), generator=generator)
    counted = torch.rand(_SEQUENCES, _LENGTH, generator=generator) < 0.7
    return text[:, :-1].contiguous(), text[:, 1:].contiguous(), counted


def model_config(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    return ModelConfig(
        **{
            **hf_to_mcore_config(hf_config),
            **layout.config,
            "params_dtype": torch.float32,
            "calculate_per_token_loss": True,
            "language_model_only": True,
            "deterministic_mode": True,  # gated delta net's torch path
            **overrides,
        }
    )


def build_model(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    (model,) = get_mcore_model(model_config(hf_config, layout, **overrides))
    return model


def linear_layers(model: nn.Module) -> list[str]:
    """What ms-swift's `all-linear` targets."""
    linear = (TELinear, TELayerNormColumnParallelLinear, TEGroupedLinear, nn.Linear)
    return [name for name, module in model.named_modules() if isinstance(module, linear)]


def add_lora(model: Any, targets: list[str], **options: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets, **options))
