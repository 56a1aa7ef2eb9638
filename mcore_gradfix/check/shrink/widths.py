"""Make every width small, but keep each relation to the layout that chooses a code path."""

import math
from typing import Any

from ...harness.layout import Layout
from ..inputs import fields as f

_HEAD_WIDTH = 16
_MIN_ROTARY_WIDTH = 8  # multimodal rope splits its half in three
_UPPER_BOUNDS = {
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_head_dim": 16,
    "v_head_dim": 16,
    "o_lora_rank": 8,
    "n_shared_experts": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_head_dim": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 8,
    "moe_latent_size": 16,
    "hidden_size_per_layer_input": 8,
    "hc_count": 2,
    "hc_mult": 2,
    "hc_lowrank": 8,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 2,
    "index_head_dim": 16,
    "indexer_head_dim": 16,
    "indexer_compress_ratio": 4,
    "index_kpool": 2,
    # Shorter than a sequence, so that they take effect.
    "sliding_window": 6,
    "index_topk": 8,
    "indexer_budget": 8,
}
_INDEXER_HEADS = 32  # with few, ReLU ties scores at zero and top-k is arbitrary
_SPARSE_ATTENTION = ("index_topk", "indexer_budget")


def shrink_widths(text: f.Fields, layout: Layout, coarse: bool, vocab_size: int = 128) -> f.Fields:
    """The fields to change. For a `coarse` dtype, rounding must not flip a top-k choice."""
    new: f.Fields = {
        key: min(size, _UPPER_BOUNDS[key]) for key, size in f.sizes(text, *_UPPER_BOUNDS).items()
    }
    new |= _attention(text, layout) | _experts(text, layout, choose_all=coarse)

    def set_present(value: int, *keys: str) -> None:
        new.update(dict.fromkeys(f.sizes(text, *keys), value))

    tp = layout.tp
    set_present(_multiple(vocab_size, tp), "vocab_size", "vocab_size_per_layer_input")
    set_present(_multiple(24, tp, layout.etp), *f.MLP_WIDTHS)
    set_present(_INDEXER_HEADS, "index_n_heads", "indexer_n_heads")
    set_present(_multiple(8, tp), "make_ngram_vocab_size_divisible_by")
    if "ple_embed_dim" in text:
        ngram_heads = new.get("heads_per_ngram", 1) * (text.get("ngram_size", 2) - 1)
        set_present(_multiple(16, ngram_heads), "ple_embed_dim")
    if coarse:
        set_present(1024, *_SPARSE_ATTENTION)
    if coarse and f.sizes(text, *f.LINEAR_HEADS):
        new["rms_norm_eps"] = 0.01  # a narrow head's output can be near zero, where a norm is steep
    for key, number in (("pad_token_id", 0), ("bos_token_id", 1), ("eos_token_id", 1)):
        if text.get(key) is not None:
            new[key] = number
    return new


def _multiple(at_least: int, *of: int) -> int:
    unit = math.lcm(*of)
    return math.ceil(at_least / unit) * unit


def _attention(text: f.Fields, layout: Layout) -> f.Fields:
    real_heads = text[f.HEADS]
    real_groups = text.get(f.KV_HEADS) or real_heads
    split = layout.tp * layout.cp  # some kinds of context parallelism split heads too
    if real_groups == real_heads:
        heads = groups = _multiple(4, split)
    else:
        is_shared = real_groups == 1 or real_groups % layout.tp
        groups = real_groups if is_shared else _multiple(2, split)
        heads = _multiple(2 * groups, split, groups)

    rope_keys = [key for key in ("rope_parameters", "rope_scaling") if text.get(key)]
    shares = [
        fields.get("partial_rotary_factor") for fields in (text, *(text[k] for k in rope_keys))
    ]
    real_width = text.get("head_dim") or text["hidden_size"] // real_heads
    rotary_share = next(filter(None, shares), text.get("rotary_dim", 0) / real_width or 1.0)
    width = max(_HEAD_WIDTH, _multiple(math.ceil(_MIN_ROTARY_WIDTH / rotary_share), 2))
    if "kv_lora_rank" not in text:  # a narrow head stays as it is
        width = min(width, real_width)

    new: f.Fields = {f.HEADS: heads, "hidden_size": heads * width}
    new |= dict.fromkeys(f.sizes(text, f.KV_HEADS), groups)
    if head_widths := f.sizes(text, "head_dim", "global_head_dim"):
        is_rotary_part = "kv_lora_rank" in text  # of latent attention
        new |= dict.fromkeys(
            head_widths, _UPPER_BOUNDS["qk_rope_head_dim"] if is_rotary_part else width
        )
    if head_widths or "kv_lora_rank" in text:
        new["hidden_size"] = _multiple(32, heads)
    new |= dict.fromkeys(f.sizes(text, "rotary_dim"), int(width * rotary_share))
    if mamba_groups := f.sizes(text, "n_groups").get("n_groups"):
        groups = _multiple(2, split) if mamba_groups % split == 0 else layout.tp
        new |= {"n_groups": groups, "mamba_num_heads": _multiple(2 * groups, split, groups)}
    for key in rope_keys:
        new[key] = _rope(text[key], int(width * rotary_share) // 2)
    if linear := f.sizes(text, *f.LINEAR_HEADS):
        fewest = min(linear.values())
        new |= {key: _multiple(2, split) * min(n // fewest, 2) for key, n in linear.items()}
    return new


def _rope(rope: dict[str, Any], frequencies: int) -> dict[str, Any]:
    new = dict(rope)
    if rope.get("mrope_section"):
        third = frequencies // 3
        new["mrope_section"] = [frequencies - 2 * third, third, third]
    for key in ("short_factor", "long_factor"):
        if isinstance(rope.get(key), list):
            new[key] = rope[key][:frequencies]
    return new


def _experts(text: f.Fields, layout: Layout, choose_all: bool) -> f.Fields:
    if not (counts := f.sizes(text, *f.EXPERTS)):
        return {}
    groups = min(text.get("n_group") or 1, 2)
    on_each_rank = min(max(counts.values()) // layout.ep, 2)
    experts = _multiple(max(4 * groups, on_each_rank * layout.ep), layout.ep, groups)
    new = dict.fromkeys(counts, experts)
    # Not 16: mcore-bridge tells a stacked weight's orientation by its shape, so none is square.
    new |= dict.fromkeys(f.sizes(text, f.EXPERT_WIDTH), _multiple(20, layout.tp, layout.etp))
    new |= {k: experts if choose_all else min(n, 2) for k, n in f.sizes(text, *f.TOP_K).items()}
    if groups > 1:
        new |= {"n_group": groups, "topk_group": groups if choose_all else 1}
    return new
