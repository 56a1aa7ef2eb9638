"""A layout as Megatron's flags give it, and the layouts that a job can have."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ...harness.layout import Layout
from ..errors import CheckError, UnreadableConfig
from . import fields as f

MAX_RANKS = 16
AXES = {
    "tp": "tensor_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "dp": "data_parallel_size",
}
EDGE_STAGES = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
OTHER_SPLITS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def real_layout(flags: Mapping[str, Any], ranks: int | None) -> Layout:
    """Without a number of `ranks`, DP is the least that fits the experts."""
    sizes = {axis: flags.get(name) for axis, name in AXES.items() if axis != "dp"}
    layout = Layout(**{axis: size for axis, size in sizes.items() if size is not None})
    if min(layout.axes.values()) < 1:
        validate(layout)
    dp, left = (least_dp(layout), 0) if ranks is None else divmod(ranks, layout.world_size)
    if left or not dp:
        raise CheckError(
            f"TP x CP x PP = {layout.world_size} does not divide the job's {ranks} ranks, "
            "which are NPROC_PER_NODE x NNODES"
        )
    has_sp = bool(flags.get("sequence_parallel")) and layout.tp > 1
    layout = replace(layout, dp=dp, sp=has_sp)
    validate(layout, max_ranks=None)
    return layout


def as_flags(layout: Layout) -> dict[str, Any]:
    sizes: dict[str, Any] = {name: getattr(layout, a) for a, name in AXES.items() if a != "dp"}
    sizes[AXES["vpp"]] = layout.vpp if layout.vpp > 1 else None
    return {**sizes, "sequence_parallel": layout.sp}


def least_dp(layout: Layout) -> int:
    """That fits the experts."""
    experts = layout.ep * layout.etp
    return experts // math.gcd(experts, layout.tp * layout.cp)


def edge_stages(flags: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The layers of the outer stages, where those differ. `None` for any other uneven split."""
    edges = tuple(flags[name] for name in EDGE_STAGES if flags.get(name) is not None)
    return None if any(map(flags.get, OTHER_SPLITS)) else edges


def validate(layout: Layout, max_ranks: int | None = MAX_RANKS) -> None:
    """Refuse a layout that no model can run on."""
    for name, size in asdict(layout).items():
        if name != "sp" and (type(size) is not int or size < 1):
            raise CheckError(f"{name.upper()} must be a whole number above 0, not {size!r}")
    if not isinstance(layout.sp, bool):
        raise CheckError(f"SP must be True or False, not {layout.sp!r}")
    if max_ranks and layout.world_size > max_ranks:
        raise CheckError(
            f"{layout} needs {layout.world_size} ranks, and the limit is {max_ranks}. "
            "Lower an axis: a size of 2 runs the same code as a larger one"
        )
    if layout.sp and layout.tp == 1:
        raise CheckError("sequence parallelism needs TP above 1")
    if layout.vpp > 1 and layout.pp == 1:
        raise CheckError("virtual pipeline stages need PP above 1")
    in_a_stage, for_experts = layout.tp * layout.cp * layout.dp, layout.ep * layout.etp
    if in_a_stage % for_experts:
        raise CheckError(
            f"EP x ETP = {for_experts} does not divide the TP x CP x DP = {in_a_stage} ranks of "
            "a pipeline stage"
        )


def validate_split(text: f.Fields, layout: Layout, edges: tuple[int, ...] | None) -> None:
    """Refuse a layout that does not divide the model at its real size."""
    if missing := [key for key in f.REQUIRED if not f.sizes(text, key)]:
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
    if edges is not None:
        _validate_stages(text[f.LAYERS], layout, edges)


def _validate_stages(layers: int, layout: Layout, edges: tuple[int, ...]) -> None:
    left, stages = layers - sum(edges), (layout.pp - len(edges)) * layout.vpp
    if edges and (stages < 0 or left < stages or (left % stages if stages else left)):
        raise CheckError(
            f"outer stages of {' and '.join(map(str, edges))} layers leave {left} of the "
            f"model's {layers}, which do not divide among the other stages of PP = {layout.pp}"
        )
    if not edges and layers % stages:
        raise CheckError(
            f"PP x VPP = {stages} does not divide the model's {f.LAYERS} = {layers}. For an "
            "uneven split, give decoder-first-pipeline-num-layers or its 'last' twin"
        )
