"""The names that Hugging Face configs use for one thing, and where the language model's are."""

from typing import Any

from ...harness import LANGUAGE_SIDE
from ..results import Change

Fields = dict[str, Any]

LAYERS, HEADS, KV_HEADS = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
REQUIRED = (LAYERS, HEADS, "hidden_size", "vocab_size")
EXPERTS = ("num_experts", "n_routed_experts", "moe_num_experts", "num_local_experts")
TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
MLP_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
EXPERT_WIDTH = "moe_intermediate_size"
LINEAR_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads")


def language_side(config: Fields) -> Fields:
    for key in LANGUAGE_SIDE:
        if isinstance(config.get(key), dict):
            return language_side(config[key])
    return config


def for_each_layer(values: list[Any], layers: int) -> list[Any]:
    """A setting that has a value for each real layer, with its kinds spread over fewer."""
    kinds = [*dict.fromkeys(values)]
    return [kinds[layer % len(kinds)] for layer in range(layers)]


def sizes(fields: Fields, *keys: str) -> dict[str, int]:
    """Those of `keys` that are set to a number above zero."""
    return {key: fields[key] for key in keys if type(fields.get(key)) is int and fields[key] > 0}


def changes_to(fields: Fields, new: Fields) -> tuple[Change, ...]:
    return tuple(Change(key, fields.get(key), v) for key, v in new.items() if fields.get(key) != v)
