"""Tiny models of transformers, loaded on a layout as users load them, and samples for them."""

import inspect
import tempfile
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from ...harness.layout import Layout
from ...harness.transformers.weights import draw_weights, save_weights

VOCABULARY = 64
LENGTHS = (16, 15, 3, 4, 9, 5, 12, 3)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_CONFIGS: Mapping[str, Mapping[str, Any]] = {
    "bert": {**_SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {
        "vocab_size": VOCABULARY,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_heads": 4,
        "num_layers": 1,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    "qwen3_moe": {**_SIZES, **_EXPERTS, "num_experts": 4},
    "glm4_moe": {**_SIZES, **_EXPERTS, "n_routed_experts": 4, "use_qk_norm": True},
    "gemma3n_text": {
        **_SIZES,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.5],
        "laurel_rank": 4,
        "layer_types": ["full_attention"],
        "tie_word_embeddings": False,
    },
    "qwen3_vl": {
        "text_config": {**_SIZES, "rope_scaling": _ROPE},
        "vision_config": {
            **_TOWER,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [],
            "num_position_embeddings": 16,
        },
    },
    "llava": {
        "text_config": {**_SIZES, "model_type": "llama"},
        "vision_config": {
            **_TOWER,
            "model_type": "clip_vision_model",
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 4,
            "patch_size": 4,
        },
        "image_token_index": 1,
        "vision_feature_layer": -1,
    },
}


def built(model_type: str, head: str, **config: Any) -> Any:
    """`head` ends the name of an auto class, as "CausalLM" does."""
    fields = {**_CONFIGS.get(model_type, _SIZES), **config}
    auto = getattr(transformers, f"AutoModelFor{head}")
    return draw_weights(auto.from_config(transformers.AutoConfig.for_model(model_type, **fields)))


def loaded(model: Any, layout: Layout, shards_at_load: bool = False) -> Any:
    """Through `from_pretrained`, if that is what shards it. EP takes the place of TP."""
    if layout.tp == 1 and not (shards_at_load and layout.dp > 1):
        return model
    from transformers.distributed import DistributedConfig

    if layout.ep > 1 and not getattr(model.config, "base_model_ep_plan", None):
        raise NotImplementedError(f"this release has no EP for {type(model).__name__}")
    how: dict[str, Any] = {"tp_plan": "auto"}
    if "tp_size" in (known := inspect.signature(DistributedConfig).parameters):
        sizes = {"tp_size": layout.tp, "fsdp_size": layout.dp, "ep_size": layout.ep}
        given = {name: size for name, size in sizes.items() if size > 1 and name in known}
        is_flag = {"enable_expert_parallel": True} if layout.ep > given.get("ep_size", 1) else {}
        how = {"distributed_config": DistributedConfig(**given, **is_flag)}
    elif layout.ep > 1:
        how = {"distributed_config": DistributedConfig(enable_expert_parallel=True)}
    if layout.ep > 1:  # on a CPU, the grouped matmul leaves the rows of others' experts unwritten
        how["experts_implementation"] = "batched_mm"
    with tempfile.TemporaryDirectory() as folder:
        save_weights(model, folder)
        return type(model).from_pretrained(folder, dtype=torch.float32, **how).train()


def texts(labels: str = "tokens") -> list[dict[str, Tensor]]:
    """Of unequal length. `labels` is "tokens", "answers" (after a prompt), "classes" or "tags"."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for number, length in enumerate(LENGTHS):
        tokens = torch.randint(2, VOCABULARY, (length,), generator=generator)
        targets = {
            "tokens": tokens,
            "answers": tokens.masked_fill(torch.arange(length) < 1 + number % 2, -100),
            "classes": torch.tensor(number % 3 % 2),
            "tags": tokens % 2,
        }
        mask = torch.ones_like(tokens)
        samples.append({"input_ids": tokens, "attention_mask": mask, "labels": targets[labels]})
    return samples
