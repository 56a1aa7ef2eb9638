"""The layout that a command asks for, and the smallest one that runs the same code."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from ...harness.layout import Layout
from ..configs.swift_args import AXES
from ..errors import CheckError
from ..layout import MAX_RANKS, validate

_SHRUNK = ("tp", "cp", "dp", "ep", "etp")
_ROOM_FOR_A_MIDDLE_STAGE = 8


def real_layout(flags: Mapping[str, Any], ranks: int | None) -> Layout:
    """Without a number of `ranks`, DP is the least that fits the experts."""
    sizes = {axis: flags.get(name) for axis, name in AXES.items() if axis != "dp"}
    layout = Layout(**{axis: size for axis, size in sizes.items() if size is not None})
    if min(layout.axes.values()) < 1:
        validate(layout)
    experts = layout.ep * layout.etp
    dp, left = experts // math.gcd(experts, layout.tp * layout.cp), 0
    if ranks is not None:
        dp, left = divmod(ranks, layout.world_size)
    if left or not dp:
        raise CheckError(
            f"TP x CP x PP = {layout.world_size} does not divide the job's {ranks} ranks, "
            "which are NPROC_PER_NODE x NNODES"
        )
    has_sp = bool(flags.get("sequence_parallel")) and layout.tp > 1
    layout = dataclasses.replace(layout, dp=dp, sp=has_sp)
    validate(layout, max_ranks=None)
    return layout


def ranks_of_the_job(variables: Mapping[str, str]) -> int | None:
    """`None` if the command leaves it open, or leaves it to torchrun, as `auto` does."""
    per_node = variables.get("NPROC_PER_NODE", "").strip()
    nodes = variables.get("NNODES", "").strip().rpartition(":")[2] or "1"
    return int(per_node) * int(nodes) if per_node.isdecimal() and nodes.isdecimal() else None


def shrunk_layout(real: Layout, has_middle_stage: bool = True) -> Layout:
    outer = dataclasses.replace(real, pp=min(real.pp, 2), vpp=min(real.vpp, 2))
    choices: list[list[Any]] = [
        [n for n in (1, 2, 4, 8) if n <= 2 * getattr(real, axis)] for axis in _SHRUNK
    ]
    candidates = (
        dataclasses.replace(outer, **dict(zip(_SHRUNK, sizes, strict=True)))
        for sizes in itertools.product(*choices)
    )
    alike = (each for each in candidates if _code_paths(each) == _code_paths(real))
    tiny = min(alike, key=lambda each: (each.world_size, each.tp, each.cp), default=real)
    if tiny.world_size > MAX_RANKS:
        raise CheckError(
            f"the smallest layout that runs the same code as {real} has {tiny.world_size} ranks, "
            f"and the limit is {MAX_RANKS}. Check it in parts, with one axis set to 1 in each"
        )
    longer = dataclasses.replace(tiny, pp=min(real.pp, 3))
    return longer if has_middle_stage and longer.world_size <= _ROOM_FOR_A_MIDDLE_STAGE else tiny


def _code_paths(layout: Layout) -> tuple[object, ...]:
    replicas_of_an_expert, left = divmod(layout.world_size // layout.pp, layout.ep * layout.etp)
    has_axes = (getattr(layout, axis) > 1 for axis in _SHRUNK)
    return (*has_axes, left, replicas_of_an_expert > 1, layout.etp == layout.tp)


def as_flags(layout: Layout) -> dict[str, Any]:
    sizes: dict[str, Any] = {name: getattr(layout, a) for a, name in AXES.items() if a != "dp"}
    sizes[AXES["vpp"]] = layout.vpp if layout.vpp > 1 else None
    return {**sizes, "sequence_parallel": layout.sp}
