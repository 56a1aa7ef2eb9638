"""Refuse a config that is malformed, or that the layout does not divide at its real size."""

from ...harness.layout import Layout
from ..errors import CheckError, UnreadableConfig
from . import fields as f

_LIMITS = {f.LAYERS: 10_000, "num_labels": 100_000}  # transformers makes lists of that length
_REQUIRED = (f.LAYERS, f.HEADS, "hidden_size", "vocab_size")
_OPTIONAL = (f.KV_HEADS, "head_dim", *f.EXPERTS, *f.LINEAR_HEADS, "intermediate_size")


def validate_file(config: f.Fields) -> None:
    """Before transformers has added its defaults."""
    if not isinstance(config.get("model_type"), str) or not config["model_type"]:
        raise CheckError("the config has no model_type, so it is not a model's config.json")
    text = f.language_side(config)
    for key in (*_REQUIRED, *_OPTIONAL):
        value, least = text.get(key), int(key in _REQUIRED)
        if value is not None and (type(value) is not int or value < least):
            raise CheckError(f"the config's {key} must be a whole number, not {value!r:.60}")
    for fields in (config, text):
        for key, limit in _LIMITS.items():
            if f.sizes(fields, key).get(key, 0) > limit:
                raise CheckError(f"the config's {key} is over {limit}")


def validate_split(text: f.Fields, layout: Layout, edge_stages: tuple[int, ...] | None) -> None:
    if missing := [key for key in _REQUIRED if not f.sizes(text, key)]:
        raise UnreadableConfig(f"the config has no {', '.join(missing)}")
    experts = f.sizes(text, *f.EXPERTS)
    if not experts and layout.ep * layout.etp > 1:
        raise CheckError("the model has no experts, so EP and ETP must be 1")
    splits = [
        ("TP", layout.tp, f.sizes(text, f.HEADS, *f.MLP_WIDTHS, "n_groups")),
        ("TP x CP", layout.tp * layout.cp, f.sizes(text, *f.LINEAR_HEADS)),
        ("EP", layout.ep, experts),
        ("ETP", layout.etp, f.sizes(text, f.EXPERT_WIDTH)),
    ]
    if layout.tp % (text.get(f.KV_HEADS) or 1):  # fewer heads than ranks are shared among them
        splits.append(("TP", layout.tp, f.sizes(text, f.KV_HEADS)))
    for axis, ranks, found in splits:
        for key, size in found.items():
            if size % ranks:
                raise CheckError(f"{axis} = {ranks} does not divide the model's {key} = {size}")
    if edge_stages is not None:
        _validate_stages(text[f.LAYERS], layout, edge_stages)


def _validate_stages(layers: int, layout: Layout, edge_stages: tuple[int, ...]) -> None:
    left, stages = layers - sum(edge_stages), (layout.pp - len(edge_stages)) * layout.vpp
    if edge_stages and (stages < 0 or left < stages or (left % stages if stages else left)):
        raise CheckError(
            f"outer stages of {' and '.join(map(str, edge_stages))} layers leave {left} of the "
            f"model's {layers}, which do not divide among the other stages of PP = {layout.pp}"
        )
    if not edge_stages and layers % stages:
        raise CheckError(
            f"PP x VPP = {stages} does not divide the model's {f.LAYERS} = {layers}. For an "
            "uneven split, give decoder-first-pipeline-num-layers or its 'last' twin"
        )
