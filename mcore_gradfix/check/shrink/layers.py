"""Keep few layers, but one of every kind."""

import math
from collections.abc import Callable

from ..errors import CheckError
from ..inputs import fields as f

_MAX_LAYERS = 64
_LEADING = ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
_TRAILING = ("num_kv_shared_layers",)
# Lists of layer numbers, with the number of the first layer.
_NUMBERED = {
    "mlp_only_layers": 0,
    "moe_layers": 0,
    "ple_layer_ids": 1,
    "engram_layer_ids": 0,
    "kv_source_layer_ids": 0,
    "index_source_layer_ids": 0,
}
# The last layer in every so many is of another kind. Each with the shortest period that works.
_PERIODS = {
    "full_attention_interval": 2,
    "interleave_moe_layer_step": 2,
    "layer_group_size": 2,
    "no_rope_layer_interval": 4,  # mcore-bridge takes it to be 4
}
_IMPLIED_PERIOD = 4  # of gated delta net, unless the config names one


def shrink_layers(text: f.Fields, stages: int) -> f.Fields:
    """The fields to change, so that the kept layers divide among `stages`."""
    total = text[f.LAYERS]
    periods = f.sizes(text, *_PERIODS)
    if "linear_num_key_heads" in text and "hc_count" not in text:
        periods.setdefault("full_attention_interval", _IMPLIED_PERIOD)
    shorter = {key: min(period, _PERIODS[key]) for key, period in periods.items()}
    listed = {key: value for key, value in text.items() if _is_per_layer(key, value, total)}
    marked = _marked_layers(text, total)

    def kind(layer: int) -> str:
        in_lists = [values[layer] for values in listed.values()]
        in_sets = [layer in layers for layers in marked.values()]
        return repr((in_lists, in_sets, [(layer + 1) % n == 0 for n in periods.values()]))

    def fits(layer: int, place: int) -> bool:
        ends = (((layer + 1) % periods[k] == 0, (place + 1) % shorter[k] == 0) for k in periods)
        return all(real == tiny for real, tiny in ends)

    # If each real stage holds whole periods, so does each tiny one: some code counts on that.
    aligned = (
        shorter[key] for key in periods if stages > 1 and total % (stages * periods[key]) == 0
    )
    kept = _choose([kind(n) for n in range(total)], fits, stages * math.lcm(*aligned))
    changes: f.Fields = {f.LAYERS: len(kept), **shorter}
    for key, values in listed.items():
        chosen = [values[layer] for layer in kept]
        changes[key] = "".join(chosen) if isinstance(values, str) else chosen
    for key, layers in marked.items():
        places = [place for place, layer in enumerate(kept) if layer in layers]
        changes[key] = [p + _NUMBERED[key] for p in places] if key in _NUMBERED else len(places)
    if "moe_layer_end_index" in text:
        changes["moe_layer_end_index"] = len(kept) - 1
    if isinstance(own := text.get("per_layer_config"), dict):
        by_layer = {int(layer): value for layer, value in own.items()}
        changes["per_layer_config"] = {
            str(place): by_layer[layer] for place, layer in enumerate(kept) if layer in by_layer
        }
    return changes


def _is_per_layer(key: str, value: object, total: int) -> bool:
    if isinstance(value, str):
        return key.endswith("_pattern") and len(value) == total
    is_other_list = key in _NUMBERED or key == "architectures" or "token" in key
    return isinstance(value, list) and len(value) == total and not is_other_list


def _marked_layers(text: f.Fields, total: int) -> dict[str, set[int]]:
    marked = {key: set(range(min(n, total))) for key, n in f.sizes(text, *_LEADING).items()}
    for key, n in f.sizes(text, *_TRAILING).items():
        marked[key] = set(range(max(total - n, 0), total))
    for key, first in _NUMBERED.items():
        if isinstance(text.get(key), list):
            marked[key] = {number - first for number in text[key]}
    return marked


def _choose(kinds: list[str], fits: Callable[[int, int], bool], unit: int) -> list[int]:
    """Real layers for each place: one of a new kind if any fits, or else the next that fits."""
    kept: list[int] = []
    unseen = set(kinds)
    while unseen or len(kept) < 2 or len(kept) % unit:
        if len(kept) == _MAX_LAYERS:
            raise CheckError(f"{_MAX_LAYERS} layers cannot hold every kind that the model has")
        fitting = [n for n in range(len(kinds)) if fits(n, len(kept))] or list(range(len(kinds)))
        new = [n for n in fitting if kinds[n] in unseen]
        later = [n for n in fitting if not kept or n > kept[-1]]
        kept.append((new or later or fitting[-1:])[0])
        unseen.discard(kinds[kept[-1]])
    return kept
