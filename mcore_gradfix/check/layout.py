"""The layouts that a check accepts."""

from dataclasses import asdict

from ..harness.layout import Layout
from .errors import CheckError

MAX_RANKS = 16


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
