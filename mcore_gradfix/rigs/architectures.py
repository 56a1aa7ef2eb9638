"""A full-size `config.json` for each architecture that mcore-bridge 1.6.5 registers.

Most are transformers' defaults, with the fields that those leave unset. Where transformers has no
class, the config is that of the nearest architecture, under the other name. None is a copy of a
published file.
"""

import copy
from typing import Any

Config = dict[str, Any]

_SIGMOID = {"scoring_func": "sigmoid"}  # transformers assumes it, and mcore-bridge reads it
_LLAMA: Config = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128000,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_MOE: Config = {
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}
_LATENT: Config = {
    "num_key_value_heads": 32,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_DEEPSEEK = {**_LLAMA, **_MOE, "n_routed_experts": 64, "n_shared_experts": 2}
_KIMI = {**_DEEPSEEK, **_LATENT, **_SIGMOID, "attention_bias": False}
_BAILING = {
    **_LLAMA,
    **_MOE,
    "head_dim": 128,
    "num_experts": 256,
    "num_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "score_function": "sigmoid",
    "use_bias": False,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
}
_QWEN3 = {**_LLAMA, "model_type": "qwen3", "head_dim": 128}


def _mrope(*section: int, **more: Any) -> Config:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [*section], **more}
    return {"rope_parameters": rope}


_QWEN2_VL = {"text_config": _mrope(16, 24, 24)}
_QWEN3_VL = {"text_config": _mrope(24, 20, 20, mrope_interleaved=True)}
_QWEN3_5 = _mrope(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
_GLM4V = {"text_config": _mrope(8, 12, 12, partial_rotary_factor=0.5)}

_BEYOND_DEFAULTS: dict[str, Config] = {
    "bailing_hybrid": {**_BAILING, **_LATENT, "layer_group_size": 8, "group_norm_size": 4},
    "bailing_moe": _BAILING,
    "deepseek": _DEEPSEEK,
    "deepseek_v2": {**_MOE, "norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _SIGMOID,
    "deepseek_v32": _SIGMOID,
    "deepseek_v4": {},
    "deepseek_v41": {"text_config": {**_KIMI, "model_type": "deepseek_v41_text"}},
    "dots1": {**_MOE, "n_routed_experts": 128, "n_shared_experts": 2},
    "ernie4_5": {},
    "ernie4_5_moe": {},
    "gemma4": {"text_config": {"num_kv_shared_layers": 12}},
    "gemma4_unified": {
        "text_config": {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": False,
            "use_bidirectional_attention": None,
        }
    },
    "glm4": {},
    "glm4_moe": {"head_dim": 128, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v": _GLM4V,
    "glm4v_moe": {"text_config": {**_GLM4V["text_config"], "head_dim": 128}},
    "glm5_next": {"text_config": _SIGMOID},
    "glm_moe_dsa": {"rope_interleave": True, "indexer_rope_interleave": True},
    "gpt_oss": {},
    "hy_v3": {"first_k_dense_replace": 1, "moe_router_use_sigmoid": True, "qk_norm": True},
    "internlm3": {**_LLAMA, "head_dim": 128, "qkv_bias": False},
    "internvl": {"tie_word_embeddings": False},
    "internvl_chat": {"llm_config": _QWEN3, "vision_config": {}},
    "kimi_k2": _KIMI,
    "kimi_k25": {"text_config": {**_SIGMOID, "model_type": "deepseek_v3"}},
    "kimi_vl": {"text_config": {**_KIMI, "q_lora_rank": None}},
    "llama": {"num_key_value_heads": 8},
    "llama4": {"text_config": {"interleave_moe_layer_step": 2}},
    "llava_onevision1_5": {"text_config": {**_QWEN3, "model_type": "LLaVAOneVision1_5_text"}},
    "mimo": {**_LLAMA, "attention_bias": True},
    "minicpmv4_6": {},
    "minimax_m2": {**_SIGMOID, "use_qk_norm": True},
    "muse_glimmer": {},
    "nemotron_h": {},
    "olmoe": {},
    "ovis2_5": {"llm_config": _QWEN3},
    "qwen2": {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "qwen2_5_omni": {"thinker_config": {**_QWEN2_VL, "tie_word_embeddings": False}},
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": {},
    "qwen2_vl": _QWEN2_VL,
    "qwen3": {"num_key_value_heads": 8, "tie_word_embeddings": True},
    "qwen3_5": {"text_config": {**_QWEN3_5, "full_attention_interval": 4}},
    "qwen3_5_moe": {"text_config": {**_QWEN3_5, "full_attention_interval": 4}},
    "qwen3_asr": {},
    "qwen3_moe": {"head_dim": 128, "norm_topk_prob": True},
    "qwen3_next": {"full_attention_interval": 4},
    "qwen3_omni_moe": {
        "thinker_config": {
            "text_config": {**_QWEN3_VL["text_config"], "head_dim": 128, "num_attention_heads": 32}
        }
    },
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": {**_QWEN3_VL, "tie_word_embeddings": False},
    "qwen4_exp": {
        "text_config": {
            **_QWEN3_5,
            "eos_token_id": 248044,
            "ple_layer_ids": [2],
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        }
    },
}
MODEL_TYPES = tuple(_BEYOND_DEFAULTS)


def full_size_config(model_type: str) -> Config:
    """A check fills in transformers' defaults, as it does for any file that leaves some out."""
    return {**copy.deepcopy(_BEYOND_DEFAULTS[model_type]), "model_type": model_type}
