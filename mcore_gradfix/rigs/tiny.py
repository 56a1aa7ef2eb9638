"""Hugging Face configs that keep every kind of layer of an architecture, at toy size."""

import copy
from typing import Any

_DECODER = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_QWEN_MOE = {**_DECODER, **_EXPERTS, "num_experts": 4, "head_dim": 16}
_QWEN_NEXT = {**_QWEN_MOE, **_GATED_DELTA_NET, "shared_expert_intermediate_size": 16}
_MULTIMODAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}

_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "qwen3": {**_DECODER, "head_dim": 16, "intermediate_size": 48},
    "qwen3_moe": _QWEN_MOE,
    "qwen3_vl": {
        "text_config": {
            **_DECODER,
            "head_dim": 8,
            "intermediate_size": 48,
            "rope_parameters": {**_MULTIMODAL_ROPE, "partial_rotary_factor": 1.0},
        },
        "vision_config": _VISION,
    },
    "qwen3_5": {
        "text_config": {
            **_DECODER,
            **_GATED_DELTA_NET,
            "head_dim": 16,
            "intermediate_size": 48,
            "full_attention_interval": 2,
            "rope_parameters": _MULTIMODAL_ROPE,
        },
        "vision_config": _VISION,
    },
    "qwen3_next": {**_QWEN_NEXT, "full_attention_interval": 2},
    "deepseek_v3": {
        **_DECODER,
        **_EXPERTS,
        "intermediate_size": 48,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "scoring_func": "sigmoid",  # transformers assumes it, and mcore-bridge reads it
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    "qwen4_exp": {
        "text_config": {
            **_QWEN_NEXT,
            "eos_token_id": 1,
            "rope_parameters": _MULTIMODAL_ROPE,
            "hc_count": 2,
            "hc_lowrank": 8,
            "ple_layer_ids": [1],
            "ple_embed_dim": 16,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 50,
            "make_ngram_vocab_size_divisible_by": 8,
            "split_ngram_parts": 2,
            "indexer_n_heads": 16,  # with few, ReLU ties scores at zero and top-k is arbitrary
            "indexer_kv_heads": 1,
            "indexer_head_dim": 16,
            "indexer_budget": 8,
            "indexer_compress_ratio": 2,
        },
        "vision_config": _VISION,
    },
}


def has_experts(model_type: str) -> bool:
    fields = _ARCHITECTURES[model_type]
    return bool(_EXPERTS.keys() <= fields.get("text_config", fields).keys())


def tiny_config(model_type: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **copy.deepcopy(_ARCHITECTURES[model_type]) | changes)
