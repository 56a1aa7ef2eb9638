"""Which parameters a TP plan shards. Releases 5.1 to 5.15 keep shards in plain tensors."""

import copy
import re
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

STYLES = "transformers.integrations.tensor_parallel"
DTENSOR_STYLES = "transformers.distributed.tensor_parallel"
"""From 5.16."""
SUMMED_LATER = "_is_summed_over_tp_at_the_end"
"""Our mark on a parameter whose gradient is rightly more than what autograd gave it."""


def tp_group(model: Any) -> Any:
    """`None` unless transformers itself has split this model over TP ranks."""
    mesh = getattr(model, "_device_mesh", None)
    if mesh is None or "tp" not in (mesh.mesh_dim_names or ("tp",)):
        return None
    group = mesh.get_group("tp") if mesh.ndim > 1 else mesh.get_group()
    return group if group.size() > 1 else None


class Planned(NamedTuple):
    name: str
    parameter: Any
    style: str | None
    """That of the parameter, or of the nearest module around it that has one."""
    styled: str
    """The name that has that style."""


def planned_parameters(model: Any) -> Iterator[Planned]:
    plan = {_generic(name): style for name, style in (model.tp_plan or {}).items()}
    for name, parameter in model.named_parameters():
        parts = name.replace(".base_layer.", ".").split(".")
        around = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
        styled = next((each for each in around if _generic(each) in plan), "")
        yield Planned(name, parameter, plan.get(_generic(styled)), styled)


def _generic(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def is_distributed_over_tp(parameter: Any) -> bool:
    """Whether it is a DTensor that is cut over TP or EP ranks, rather than by FSDP alone."""
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        return False
    axes = zip(mesh.mesh_dim_names or ("tp",), parameter.placements, strict=True)
    return any(name in ("tp", "ep") and not each.is_replicate() for name, each in axes)


def plain_shards(model: Any) -> set[Any]:
    """The parameters of which this rank has a part, though they are no DTensors."""
    styles = getattr(sys.modules.get(STYLES), "ALL_PARALLEL_STYLES", {})
    found = set()
    for name, parameter, style, _ in planned_parameters(model):
        if ".lora_" in name:  # PEFT marks the factor that it shards
            style = getattr(model.get_submodule(name.rpartition(".")[0]), "_hf_tp_plan", None)
        is_plain = not hasattr(parameter, "placements")
        if is_plain and style in styles and _cuts(styles[style], parameter.dim()):
            found.add(parameter)
    return found


def _cuts(style: Any, dimensions: int) -> bool:
    if not hasattr(style, "get_expected_sharded_shape"):  # before 5.1
        cuts_any = "wise" in type(style).__name__ or "Gemm" in type(style).__name__
        return cuts_any and (dimensions > 1 or "Colwise" in type(style).__name__)
    style, whole = copy.copy(style), (4,) * dimensions
    style.rank, style.device_mesh = 0, SimpleNamespace(size=lambda: 2)
    return tuple(style.get_expected_sharded_shape(whole)) != whole
