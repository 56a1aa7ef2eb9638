"""What the kind of a layer says about its parameters, where Megatron's tag may be wrong.

The guard judges the norm from this, so `grad_norm_shards` must not share it: a mistake in the
patch would then pass unseen.
"""

import functools
from typing import Any

_SHARDED = {
    "ColumnParallelLinear": ("weight", "bias"),
    "RowParallelLinear": ("weight",),
    "VocabParallelEmbedding": ("weight",),
}


Placed = tuple[str, Any, Any, bool | None, bool]
"""A parameter's name, itself, its layer, whether TP splits it (`None` if the layer does not tell),
and whether it is of a routed expert, which TP does not govern."""


def placed_parameters(model: Any) -> list[Placed]:
    """Each parameter once."""
    placed: list[Placed] = []
    _visit(placed, set(), "", model, in_experts=False, on_replica=False)
    return placed


def _visit(
    placed: list[Placed],
    seen: set[int],
    prefix: str,
    module: Any,
    in_experts: bool,
    on_replica: bool,
) -> None:
    fields = vars(module)  # a module's own attribute lookup is slow
    for attribute, parameter in fields["_parameters"].items():
        if parameter is not None and id(parameter) not in seen:
            seen.add(id(parameter))
            is_shard = None if in_experts else not on_replica and _is_sharded(module, attribute)
            placed.append((prefix + attribute, parameter, module, is_shard, in_experts))
    if not (children := fields["_modules"]) or id(module) in seen:
        return
    seen.add(id(module))
    # An adapter on a replica is one too, even if its factors are of a sharded class.
    if "base_layer" in children:
        on_replica = _is_sharded(children["base_layer"], "weight") is False
    for name, child in children.items():
        if child is not None and ((own := vars(child))["_parameters"] or own["_modules"]):
            is_routed = name == "experts" and hasattr(module, "token_dispatcher")
            _visit(placed, seen, f"{prefix}{name}.", child, in_experts or is_routed, on_replica)


def _is_sharded(module: Any, attribute: str) -> bool | None:
    sharded, is_te_linear = _kind(module.__class__)
    if not sharded and not is_te_linear:
        return None
    fields = vars(module)
    if sharded:
        group = fields.get("tp_group")
        spans_ranks = fields.get("tp_size") != 1 and (group is None or group.size() > 1)
        return attribute in sharded if spans_ranks else None
    mode = fields.get("parallel_mode")
    if mode == "duplicated" or (mode is None and fields.get("tp_size") == 1):
        return False
    return True if mode in ("column", "row") and attribute == "weight" else None


@functools.cache
def _kind(layer_class: type) -> tuple[tuple[str, ...], bool]:
    """By name, which Transformer Engine's and MindSpeed's layers share with the native ones."""
    names = [each.__name__ for each in layer_class.__mro__]
    for ending, sharded in _SHARDED.items():
        if any(name.endswith(ending) for name in names):
            return sharded, False
    return (), "TELinear" in names
