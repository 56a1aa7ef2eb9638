"""A job that trains a Hugging Face architecture through mcore-bridge, as ms-swift does."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import peft
import torch
from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config
from mcore_bridge.model import get_mcore_model_type, get_model_meta
from megatron.core.extensions.transformer_engine import (
    TEGroupedLinear,
    TELayerNormColumnParallelLinear,
    TELinear,
)
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.utils import get_attr_wrapped_model, get_model_config
from torch import Tensor, nn

from .batches import Batches
from .layout import Layout
from .trainer import Job

TABLES_AS_WEIGHTS = {"NGRAM_EMBEDDING_CPU_OFFLOAD": "0"}
"""Or mcore-bridge 1.8 keeps PLE's table apart, where only a checkpoint can fill it."""

_TARGET_CLASSES = {
    "all-linear": (TELinear, TELayerNormColumnParallelLinear, TEGroupedLinear, nn.Linear),
    "all-embedding": (LanguageModelEmbedding,),
    "all-router": (TopKRouter,),
}


def language_model_job(
    hf_config: Any,
    lora: bool | str | Sequence[str] = False,
    *,
    modules_to_save: Sequence[str] = (),
    batches: Batches | None = None,
    **overrides: Any,
) -> Job:
    """Full fine-tuning, or LoRA on all linear layers, a regular expression or a list of targets.

    `overrides` go to the Megatron config.
    """
    data = batches or Batches(hf_to_mcore_config(hf_config)["padded_vocab_size"])
    targets = ["all-linear"] if lora is True else lora

    def adapt(chunk: Any) -> Any:
        if not targets:
            return chunk
        names = targets if isinstance(targets, str) else module_names(chunk, targets)
        return add_lora(chunk, names, modules_to_save=module_names(chunk, modules_to_save) or None)

    def build(layout: Layout) -> list[Any]:
        return [adapt(c) for c in get_mcore_model(model_config(hf_config, layout, **overrides))]

    def token_losses(model: Any, number: int) -> Tensor:
        batch, is_last = data.on_this_rank(number), get_attr_wrapped_model(model, "post_process")
        # A multimodal model cuts its input over CP ranks by itself, after the embedding.
        config = get_model_config(model)
        axes = (3,) if config.position_embedding_type == "mrope" else ()
        output: Tensor = model(
            input_ids=batch.all_input_ids if config.is_multimodal else batch.input_ids,
            position_ids=batch.position_ids.expand(*axes, -1, -1),
            attention_mask=None,
            labels=batch.labels if is_last else None,
            packed_seq_params=batch.packed_seq_params,
            **dict.fromkeys(_media_inputs(model)),
        )
        return output[batch.loss_mask] if is_last else output

    return Job(build, token_losses, data.count, batch_shape=data.shape)


def _media_inputs(model: Any) -> list[str]:
    """Inputs that a multimodal model insists on, and that are `None` for text."""
    while hasattr(model, "module"):
        model = model.module
    return [*getattr(getattr(model, "language_model", None), "extra_forward_keys", ())]


def model_config(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    os.environ.update(TABLES_AS_WEIGHTS)
    kind = get_mcore_model_type(hf_config.model_type) or "gpt"
    can_skip_towers = hasattr(ModelConfig, "language_model_only")  # from mcore-bridge 1.5 on
    config = (getattr(get_model_meta(kind), "config_cls", None) or ModelConfig)(
        **{
            "mcore_model_type": kind,
            **hf_to_mcore_config(hf_config),
            **layout.config,
            "params_dtype": torch.bfloat16 if overrides.get("bf16") else torch.float32,
            "calculate_per_token_loss": True,
            **({"language_model_only": True} if can_skip_towers else {}),
            "overlap_p2p_comm": layout.vpp > 1,
            "batch_p2p_comm": layout.vpp == 1,
            **overrides,
        }
    )
    if config.is_multimodal and not can_skip_towers:
        config.model_meta = dataclasses.replace(config.model_meta, visual_cls=_NoTowers)
    return config


class _NoTowers(nn.Identity):
    def get_inputs_embeds(self, embeddings: Tensor, **_: Any) -> Tensor:
        return embeddings


def module_names(model: nn.Module, targets: Sequence[str]) -> list[str]:
    """`targets`, with ms-swift's words for whole classes of layers spelled out."""
    classes = tuple(cls for target in targets for cls in _TARGET_CLASSES.get(target, ()))
    by_class = [name for name, module in model.named_modules() if isinstance(module, classes)]
    return [*by_class, *(target for target in targets if target not in _TARGET_CLASSES)]


def add_lora(model: Any, targets: str | list[str], **options: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets, **options))
