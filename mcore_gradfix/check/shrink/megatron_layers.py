"""The fewest layers that have each kind of a Megatron model's, and their split over the stages."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...harness.layout import Layout
from ..inputs.layout import EDGE_STAGES

Settings = Mapping[str, Any]
"""Under the names of Megatron-LM's arguments."""

STAGES = "pipeline_model_parallel_layout"
IN_THE_SPLIT = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_EVERY_NTH: Mapping[str, Callable[[int, int], bool]] = {
    "moe_layer_freq": lambda layer, n: layer % n == 0,
    "window_attn_skip_freq": lambda layer, n: (layer + 1) % n != 0,
    "linear_attention_freq": lambda layer, n: (layer + 1) % n != 0,
    "no_rope_freq": lambda layer, n: (layer + 1) % n == 0,
}
"""Each is a list with an entry for each layer, or a number that stands for one."""
_LISTS = (*_EVERY_NTH, "csa_compress_ratios", "cp_comm_type")
_RATIOS = {"hybrid_attention_ratio": "*", "hybrid_mlp_ratio": "-"}


def virtual_stages(real: Settings) -> int:
    """Of each pipeline rank, however the job spells that."""
    ranks = real["pipeline_model_parallel_size"]
    if stages := _stages_of(real):
        return max(len(stages) // ranks, 1)
    if on_each := real.get("num_layers_per_virtual_pipeline_stage"):
        layers = real["num_layers"] + sum(bool(real.get(name)) for name in IN_THE_SPLIT)
        return max(int(layers // ranks // on_each), 1)
    names = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
    return next(filter(None, map(real.get, names)), 1) if ranks > 1 else 1


def has_mtp_apart(real: Settings) -> bool:
    """Whether MTP is on a stage before the loss's."""
    return bool(real.get(STAGES)) and any("m" in stage for stage in _stages_of(real)[:-1])


def shrink_layers(real: Settings, layout: Layout, is_split: bool) -> dict[str, Any]:
    """For `layout`. Unless it `is_split`, one rank gets the same layers."""
    pattern_name, pattern, mtp_patterns = _pattern_of(real)
    count = len(pattern) or real["num_layers"]
    by_layer = {name: each for name in _LISTS if (each := _for_each_layer(real, name, count))}
    columns = [*by_layer.values(), *filter(None, [pattern])]
    kinds = {tuple(each[layer] for each in columns): layer for layer in reversed(range(count))}
    sizes = _stage_sizes(real, layout, max(len(kinds), 2))
    kept = [*itertools.islice(itertools.cycle(sorted(kinds.values())), sum(sizes))]
    mtp = min(real.get("mtp_num_layers") or 0, 2)
    new: dict[str, Any] = {"num_layers": len(kept)} | ({"mtp_num_layers": mtp} if mtp else {})
    for name, values in by_layer.items():  # some have entries for MTP's layers too
        new[name] = [values[layer] for layer in kept] + values[count:][:mtp]
    if pattern:
        own = iter(pattern[layer] for layer in kept)
        stages = ("".join(itertools.islice(own, size)) for size in sizes)
        between = "|" if is_split and "|" in (real.get(pattern_name) or "") else ""
        new |= dict.fromkeys(_RATIOS, 0.0)
        new[pattern_name] = "/".join([between.join(stages), *mtp_patterns[:2]])
    return new | _split(real, layout, sizes, mtp, is_split)


def _pattern_of(real: Settings) -> tuple[str, str, list[str]]:
    """A hybrid model's: the setting, a letter for each layer, and the letters of each MTP layer."""
    for name in filter(real.get, PATTERNS):
        main, *of_mtp = real[name].split("/")
        return name, main.replace("|", ""), of_mtp
    others = "".join(letter for name, letter in _RATIOS.items() if real.get(name))
    return PATTERNS[1], others and f"M{others}", []


def _for_each_layer(real: Settings, name: str, count: int) -> list[Any]:
    if type(value := real.get(name)) is int and value > 1 and name in _EVERY_NTH:
        return [int(_EVERY_NTH[name](layer, value)) for layer in range(count)]
    return [*value] if isinstance(value, list | tuple) and len(value) >= max(count, 2) else []


def _stages_of(real: Settings) -> list[str]:
    """Where the job lists them. MTP's layers are "m"."""
    stages = getattr(real.get(STAGES), "input_data", real.get(STAGES))
    if isinstance(stages, str):
        repeats = re.compile(r"\(([^()]*)\)\*(\d+)")
        return repeats.sub(lambda found: found[1] * int(found[2]), stages).split("|")
    if stages:
        return ["m" * [*stage].count("mtp") for stage in stages]
    main = next(filter(None, map(real.get, PATTERNS)), "").partition("/")[0]
    return main.split("|") if "|" in main else []


def _stage_sizes(real: Settings, layout: Layout, least: int) -> list[int]:
    stages = layout.pp * layout.vpp
    first, last = (stages > 1 and _is_short(real, edge, layout) for edge in (0, 1))
    each = max(math.ceil((least + first + last) / stages), 1 + (first or last))
    return [each - (first and n == 0) - (last and n == stages - 1) for n in range(stages)]


def _is_short(real: Settings, edge: int, layout: Layout) -> bool:
    """Whether the first or the last stage has a layer fewer than the others."""
    is_uneven = real.get(EDGE_STAGES[edge]) is not None and layout.vpp == 1
    return is_uneven or bool(real.get(IN_THE_SPLIT[edge]))


def _split(
    real: Settings, layout: Layout, sizes: list[int], mtp: int, is_split: bool
) -> dict[str, Any]:
    new: dict[str, Any] = dict.fromkeys(
        (
            STAGES,
            *EDGE_STAGES,
            "num_layers_per_virtual_pipeline_stage",
            "num_virtual_stages_per_pipeline_rank",
        )
    )
    if not is_split or layout.pp == 1:
        return new | dict.fromkeys(IN_THE_SPLIT, False)
    if real.get(STAGES):
        stages = ["t" * size for size in sizes]
        is_apart = has_mtp_apart(real) and layout.pp > 2  # the first rank cannot have it
        stages[-2 if is_apart else -1] += "m" * mtp
        stages[-1] = stages[-1].lstrip("t") if is_apart else stages[-1]
        stages[0] += "t" * sizes[-1] * is_apart
        return new | {STAGES: f"E{'|'.join(stages)}L"}
    for name, size in zip(EDGE_STAGES, (sizes[0], sizes[-1]), strict=True):
        new[name] = size if real.get(name) is not None and layout.vpp == 1 else None
    if layout.vpp > 1 and not _stages_of(real):
        new["num_virtual_stages_per_pipeline_rank"] = layout.vpp
    return new
