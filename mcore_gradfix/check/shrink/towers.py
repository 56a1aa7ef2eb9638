"""Shrink the vision and audio towers of a multimodal config. Images keep their real patches."""

from collections.abc import Iterator

from ..inputs import fields as f
from ..results import Change

_WIDTH, _MLP_WIDTH, _HEADS, _LAYERS = 32, 48, 2, 2
_WIDTHS = ("embed_dim", "d_model", "hidden_size")  # the first that is there is the tower's own
_MLP_WIDTHS = ("intermediate_size", "encoder_ffn_dim", "downsample_hidden_size")
_OUTPUT_WIDTHS = (
    *("out_hidden_size", "output_dim", "output_proj_dims", "text_hidden_size"),
    *("vision_output_dim", "projector_input_dim", "projector_output_dim", "mm_embed_dim"),
)
_FIXED = {
    **dict.fromkeys(("depth", "num_hidden_layers", "num_layers", "encoder_layers"), _LAYERS),
    **dict.fromkeys(("num_heads", "attention_heads", "encoder_attention_heads"), _HEADS),
    **dict.fromkeys((f.HEADS, f.KV_HEADS), _HEADS),
    **dict.fromkeys(("head_dim", "global_head_dim"), _WIDTH // _HEADS),
}
_LAYER_LISTS = {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [_LAYERS - 1]}
_MAX_MULTIPLE = 4  # a pixel shuffle or a patch merger needs the exact multiple


def shrink_towers(config: f.Fields, real_text_width: int) -> tuple[Change, ...]:
    """In place, once the language model has been shrunk."""
    text, changes = f.language_side(config), []
    for name, tower in _towers(config):
        new = _smaller(tower, text["hidden_size"])
        changes += [Change(f"{name}.{k}", tower[k], v) for k, v in new.items() if tower[k] != v]
        tower.update(new)
    if text is not config and config.get("hidden_size") == real_text_width:
        config["hidden_size"] = text["hidden_size"]
    if config.get("enable_audio_output"):  # Megatron never builds that part
        config["enable_audio_output"] = False
    return tuple(changes)


def _towers(config: f.Fields) -> Iterator[tuple[str, f.Fields]]:
    for name, value in config.items():
        if name == "thinker_config" and value:
            yield from _towers(value)
        elif name in ("vision_config", "vit_config", "audio_config") and isinstance(value, dict):
            yield name, value


def _smaller(tower: f.Fields, text_width: int) -> f.Fields:
    new: f.Fields = {key: min(size, _FIXED[key]) for key, size in f.sizes(tower, *_FIXED).items()}
    new |= {key: 0.0 for key, rate in tower.items() if "drop" in key and type(rate) is float}
    new |= {key: layers for key, layers in _LAYER_LISTS.items() if tower.get(key)}
    new |= dict.fromkeys(f.sizes(tower, *_OUTPUT_WIDTHS), text_width)
    if "audio_embed_dim" in tower:  # it has no layers, and its output is the processor's features
        return {}
    if not (widths := f.sizes(tower, *_WIDTHS)):
        return new
    own, *outputs = widths
    new |= {own: _WIDTH} | dict.fromkeys(outputs, text_width)
    for key, size in f.sizes(tower, *_MLP_WIDTHS).items():
        multiple, left = divmod(size, widths[own])
        new[key] = _MLP_WIDTH if left or multiple > _MAX_MULTIPLE else multiple * _WIDTH
    return new
