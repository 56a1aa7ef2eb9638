"""Make each width among Megatron's own settings small, and keep what chooses a code path."""

from typing import Any

from ...harness.layout import Layout
from .megatron_layers import Settings

LENGTH = 32
VOCABULARY = 120
_PADDED_VOCABULARY = 128
_HEADS = 8
_BOUNDS = {
    "ffn_hidden_size": 96,
    "moe_ffn_hidden_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "moe_latent_size": 32,
    "kv_channels": 16,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 16,
    "v_head_dim": 32,
    "output_projection_lora_rank": 8,
    "output_projection_groups": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "mamba_state_dim": 16,
    "mamba_head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_num_groups": 4,
    "dsa_indexer_head_dim": 32,
    "mhc_num_residual_streams": 2,
    "recompute_num_layers": 1,
    # Shorter than a sequence, so that they take effect.
    "dsa_indexer_topk": 8,
    "csa_window_size": 8,
}
_OF_ONE_KIND = {
    "multi_latent_attention": ("q_lora", "kv_lora", "qk_", "v_head", "output_projection"),
    "experimental_attention_variant": ("linear_", "dsa_", "csa_"),
    "enable_mhc_connections": ("mhc_",),
}
_LENGTHS = ("seq_length", "encoder_seq_length", "sequence_length", "max_seq_length_per_sample")


def shrink_widths(real: Settings, layout: Layout, is_coarse: bool) -> dict[str, Any]:
    """For a dtype that `is_coarse`, rounding must not flip a top-k choice."""
    new: dict[str, Any] = {n: min(real[n], most) for n, most in _BOUNDS.items() if real.get(n)}
    new |= {"hidden_size": 64, "num_attention_heads": _HEADS, "max_position_embeddings": LENGTH}
    new |= dict.fromkeys(filter(real.get, _LENGTHS), LENGTH)
    new.setdefault("ffn_hidden_size", _BOUNDS["ffn_hidden_size"])
    if groups := real.get("num_query_groups"):
        is_shared = groups == 1 or groups < real["tensor_model_parallel_size"]
        each_its_own = groups == real["num_attention_heads"]
        new["num_query_groups"] = _HEADS if each_its_own else 1 if is_shared else _HEADS // 2
    if isinstance(window := real.get("window_size"), tuple | list):
        new["window_size"] = tuple(min(side, LENGTH // 4) for side in window)
    if real.get("dsa_indexer_topk"):
        new["dsa_indexer_n_heads"] = 32  # with few, ReLU ties scores at zero
        new["dsa_indexer_topk"] = LENGTH if is_coarse else new["dsa_indexer_topk"]
    return new | _experts(real, layout, is_coarse)


def padding_of_the_vocabulary(tp: int) -> dict[str, Any]:
    """Megatron pads it to a multiple of TP times that setting."""
    return {
        "padded_vocab_size": None,
        "should_pad_vocab": True,
        "pad_vocab_size": True,
        "make_vocab_size_divisible_by": _PADDED_VOCABULARY // tp,
    }


def is_in_use(name: str, real: Settings) -> bool:
    """Megatron-LM has a default for each size of every kind of model."""
    if name.startswith("mamba_"):
        return any(value for key, value in real.items() if key.startswith(("hybrid_", "is_hybrid")))
    return all(real.get(kind) for kind, own in _OF_ONE_KIND.items() if name.startswith(own))


def _experts(real: Settings, layout: Layout, chooses_all: bool) -> dict[str, Any]:
    if not (count := real.get("num_experts")):
        return {}
    groups = min(real.get("moe_router_num_groups") or 1, 2)
    experts = min(count, max(4 * groups, 2 * layout.ep))
    chosen = experts if chooses_all else min(real["moe_router_topk"], 2)
    new = {"num_experts": experts, "moe_router_topk": chosen}
    if groups > 1:
        new |= {"moe_router_num_groups": 2, "moe_router_group_topk": 1 + chooses_all}
    return new
