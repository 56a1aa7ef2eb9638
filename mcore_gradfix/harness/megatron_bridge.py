"""A job that trains a Hugging Face architecture through NVIDIA's Megatron-Bridge, as verl does."""

import copy
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.peft import utils
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from ..frameworks.megatron.models import unwrapped
from .batches import Batch, Batches
from .layout import Layout
from .trainer import Job

ADAPTERS = {
    "lora": ("lora", "LoRA"),
    "canonical_lora": ("canonical_lora", "CanonicalLoRA"),
    "dora": ("dora", "DoRA"),
    "vlm_lora": ("lora", "VLMLoRA"),
}
"""By the names that Megatron-Bridge and verl give them: each one's module and class."""
RANK = 8
_FINALIZE = "finalize_model_grads_with_expert_adapter_sync"  # from 0.8

# These compute what their plain forms do, with kernels that the CPU stack lacks.
_FUSIONS = (
    *("moe_permute_fusion", "moe_router_fusion"),
    *("bias_activation_fusion", "cross_entropy_loss_fusion"),
)

Adapt = Callable[[list[Any]], list[Any]]


def bridge_job(
    hf_config: Any,
    adapt: Adapt | None = None,
    *,
    batches: Batches,
    own_trainer: bool = True,
    images: Callable[[Batch], dict[str, Any]] | None = None,
    **overrides: Any,
) -> Job:
    """Full fine-tuning, or of what `adapt` adds to the chunks. `overrides` go to the provider.

    The step ends as in Megatron-Bridge's `own_trainer`, or else as in verl's. `images` gives more
    inputs for a batch. Without it, a multimodal model's towers do not run, and are frozen.
    """
    finalize = getattr(utils, _FINALIZE, None) if own_trainer else None

    def build(layout: Layout) -> list[Any]:
        provider = model_provider(hf_config, layout, **overrides)
        if adapt:
            provider.register_pre_wrap_hook(adapt)
        chunks = provider.provide_distributed_model(
            wrap_with_ddp=False, mixed_precision_wrapper=None
        )
        for chunk in () if images else chunks:
            _freeze_towers(chunk)
        if finalize:
            utils.enable_expert_parallel_grad_sync_in_finalize(chunks)
        return list(chunks)

    def token_losses(model: Any, number: int) -> Tensor:
        batch, is_last = batches.on_this_rank(number), get_attr_wrapped_model(model, "post_process")
        inputs = {
            "input_ids": batch.input_ids,
            "position_ids": batch.position_ids,
            "attention_mask": None,
            "labels": batch.labels.clamp(min=0) if is_last else None,
            "loss_mask": batch.loss_mask.float(),
            "packed_seq_params": batch.packed_seq_params,
        }
        language_model = unwrapped(model)._modules.get("language_model")
        if getattr(language_model, "position_embedding_type", None) == "mrope":
            inputs["position_ids"] = batch.position_ids.expand(3, -1, -1)
        if language_model and not batches.packed:  # it cuts its input over CP ranks by itself
            inputs["input_ids"] = batch.all_input_ids
        output = model(**inputs | (images(batch) if images else {}))
        losses: Tensor = output[0] if isinstance(output, tuple) else output  # with their mask
        return losses[batch.loss_mask] if is_last else losses

    return Job(build, token_losses, batches.count, batch_shape=batches.shape, finalize=finalize)


def _freeze_towers(chunk: Any) -> None:
    if language_model := chunk._modules.get("language_model"):
        for parameter in {*chunk.parameters()} - {*language_model.parameters()}:
            parameter.requires_grad = False


def default_provider(hf_config: Any) -> Any:
    """Megatron-Bridge's config of an architecture, which also builds it."""
    bridge = AutoBridge.from_hf_config(copy.deepcopy(hf_config))
    return bridge.to_megatron_provider(load_weights=False)


def model_provider(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    provider = default_provider(hf_config)
    dtype = torch.bfloat16 if overrides.get("bf16") else torch.float32
    fields = {
        **layout.config,
        **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype),
        **dict.fromkeys(("fp16", "bf16", *_FUSIONS), False),
        "calculate_per_token_loss": True,
        "overlap_p2p_comm": layout.vpp > 1,
        "batch_p2p_comm": layout.vpp == 1,
        **overrides,
    }
    for name, value in fields.items():
        setattr(provider, name, value)
    provider.finalize()
    return provider


def adapter_class(kind: str) -> Any:
    module, name = ADAPTERS[kind]
    return getattr(importlib.import_module(f"megatron.bridge.peft.{module}"), name)


def adapting(kind: str, options: Mapping[str, Any]) -> Adapt:
    """`options` are fields of that kind's class."""
    return lambda chunks: adapter_class(kind)(**{"dim": RANK, **options})(chunks, training=True)
