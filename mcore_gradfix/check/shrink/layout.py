"""The smallest layout that runs the same code as the real one."""

import dataclasses
import itertools
from typing import Any

from ...harness.layout import Layout
from ..errors import CheckError
from ..inputs.layout import MAX_RANKS

_SHRUNK = ("tp", "cp", "dp", "ep", "etp")
_ROOM_FOR_A_MIDDLE_STAGE = 8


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
