"""Shrink a config object of transformers in place, whatever the kind of its model."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from ...harness.layout import Layout
from ..inputs import fields as f
from ..results import Change
from .layers import shrink_layers
from .towers import shrink_towers
from .widths import shrink_widths

_MARK = "_is_shrunk"
_EXPERT_WIDTH = 48  # torch's grouped matmul needs rows of a multiple of 16 bytes, under TP too
_WIDTH = 64
_VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input", "decoder_vocab_size")
_RATE = re.compile(r"drop(?!_last|_token|less)|jitter|mask_\w+_prob")
_LIMITS = {
    r"(num_|n_)?(en|de)coder_layers|num_decoder_layers|num_layers|n_layers?": 2,
    r"(en|de)coder_attention_heads|num_heads|n_heads?": 4,
    r"((en|de)coder_)?ffn_(dim|hidden_size)|d_ff|n_inner|hidden_dim|intermediate_size": 48,
    r"d_kv": 16,
}
"""Of sizes that only some families have, by a pattern of their names."""
_AS_WIDE_AS_THE_MODEL = (
    r"d_model|n_embd|word_embed_proj_dim|embedding_size|pooler_\w+_size|attention_hidden_size|dim"
)


def shrink_config(config: Any, layout: Layout, vocab_size: int | None) -> list[Change]:
    """Special tokens keep their ids. `None` keeps the vocabulary."""
    if is_shrunk(config):
        return []
    real = config.to_dict()
    for name, own in _aliases(config, real):
        own.setdefault(*name)
    tiny = copy.deepcopy(real)
    text = f.language_side(tiny)
    before = dict(text)
    changes = _shrink_part(text, layout, vocab_size)
    if text is not tiny or "vision_config" in tiny:
        changes += shrink_towers(tiny, before.get("hidden_size", 0)) if changes else ()
    for part in _other_parts(config, tiny):
        if part is not text and part.get("hidden_size", _WIDTH + 1) > _WIDTH:  # not yet shrunk
            changes += _shrink_part(part, layout, vocab_size)
    if text is not tiny and f.sizes(tiny, "vocab_size"):
        tiny["vocab_size"] = text.get("vocab_size", tiny["vocab_size"])
    _assign(config, real, tiny)
    return changes


def is_shrunk(config: Any) -> bool:
    return bool(vars(config).get(_MARK))


def _aliases(config: Any, fields: f.Fields) -> list[tuple[tuple[str, Any], f.Fields]]:
    """GPT-2's `n_embd` is `hidden_size` too."""
    named = (name for name in f.REQUIRED if config.attribute_map.get(name) in fields)
    found = [((name, fields[config.attribute_map[name]]), fields) for name in named]
    for name, part in _parts(config).items():
        found += _aliases(part, fields[name]) if isinstance(fields.get(name), dict) else []
    return found


def _other_parts(config: Any, fields: f.Fields) -> Iterator[f.Fields]:
    for name, part in _parts(config).items():
        if isinstance(fields.get(name), dict):
            yield from (fields[name], *_other_parts(part, fields[name]))


def _parts(config: Any) -> dict[str, Any]:
    return {name: part for name, part in vars(config).items() if hasattr(part, "sub_configs")}


def _shrink_part(fields: f.Fields, layout: Layout, vocab_size: int | None) -> list[Change]:
    if not f.sizes(fields, "hidden_size"):
        return []
    new = shrink_layers(fields, 1) if f.sizes(fields, f.LAYERS) else {}
    if f.sizes(fields, f.HEADS):
        new |= shrink_widths(fields | new, layout, coarse=False)
        if fields[f.HEADS] * (fields.get("head_dim") or 0) == fields["hidden_size"]:
            new["hidden_size"] = new[f.HEADS] * new["head_dim"]  # some models count on that
    else:
        new["hidden_size"] = min(fields["hidden_size"], _WIDTH)
    new = {key: value for key, value in new.items() if not key.endswith("_token_id")}
    for key, size in f.sizes(fields, *_VOCABULARIES).items():
        new[key] = min(size, vocab_size or size)
    new |= dict.fromkeys(f.sizes(fields, f.EXPERT_WIDTH, *f.MLP_WIDTHS), _EXPERT_WIDTH)
    for key in (key for key in f.MLP_WIDTHS if isinstance(fields.get(key), list)):
        new[key] = [_EXPERT_WIDTH] * len((fields | new)[key])
    for key, size in f.sizes(fields, *fields).items():
        if size == fields["hidden_size"] and re.fullmatch(_AS_WIDE_AS_THE_MODEL, key):
            new[key] = new["hidden_size"]
        for pattern, limit in _LIMITS.items():
            if key not in new and re.fullmatch(pattern, key):
                new[key] = min(size, limit)
    new |= _state_space(fields | new)
    changes = f.changes_to(fields, new)
    fields.update(new)
    return [*changes]


def _state_space(fields: f.Fields) -> f.Fields:
    """Mamba's heads have to fill its inner width."""
    expansions = f.sizes(fields, "mamba_expand", "expand")
    inner = fields["hidden_size"] * next(iter(expansions.values()), 0)
    sizes = {
        **dict.fromkeys(("mamba_n_heads", "n_mamba_heads", "num_heads"), 4),
        **dict.fromkeys(("mamba_d_head", "mamba_headdim"), inner // 4),
        **dict.fromkeys(("mamba_d_state", "state_size", "mamba_chunk_size", "chunk_size"), 8),
        "mamba_d_ssm": inner,
        "mamba_n_groups": 1,
    }
    if not f.sizes(fields, f.HEADS):
        sizes |= {"intermediate_size": inner, "head_dim": inner // 4, "n_groups": 1}
    return {key: sizes[key] for key in f.sizes(fields, *sizes)} if inner else {}


def _assign(config: Any, real: f.Fields, tiny: f.Fields) -> None:
    parts = _parts(config)
    # A standard name comes last, and so holds over the family's own.
    for key in sorted(tiny, key=lambda key: key in config.attribute_map):
        if key in parts and isinstance(tiny[key], dict):
            _assign(parts[key], real[key], tiny[key])
        elif type(tiny[key]) is float and _RATE.search(key):
            _set(config, key, 0.0)
        elif tiny[key] != real.get(key):
            _set(config, key, tiny[key])
    vars(config).pop("quantization_config", None)
    vars(config)[_MARK] = True


def _set(config: Any, key: str, value: Any) -> None:
    derived = getattr(type(config), key, None)
    if not isinstance(derived, property) or derived.fset:
        setattr(config, key, value)
