"""How a replicated parameter's gradient is reduced over tensor-parallel ranks.

Megatron's `finalize_model_grads` decides that from attributes of the parameter. This is the one
place that knows them.
"""

import enum
from collections.abc import Iterable
from typing import Any

_AVERAGE_TAG = "average_gradients_across_tp_domain"
_SUM_TAG = "sequence_parallel"  # heeded only while the model uses sequence parallelism
ALWAYS_SUM_TAG = "sum_gradients_across_tp_domain"  # from megatron-core 0.21
TAGS = (_AVERAGE_TAG, _SUM_TAG)
_CHOSEN = "mcore_gradfix_chose_sync"
_PIN = "mcore_gradfix_tags_before_pin"
_PINNED = (*TAGS, ALWAYS_SUM_TAG, _CHOSEN)


class Sync(enum.Enum):
    SUM = "sum"
    """For a partial gradient: each rank saw only its share of the tokens."""
    AVERAGE = "average"
    """For a complete gradient. Keeps replicas equal even if kernels are not deterministic."""
    NONE = "none"
    """For a complete gradient, or a shard."""


def sync_of(parameter: Any, sequence_parallel: bool) -> Sync:
    if getattr(parameter, _AVERAGE_TAG, False):
        return Sync.AVERAGE
    if sequence_parallel and getattr(parameter, _SUM_TAG, False):
        return Sync.SUM
    return Sync.NONE


def is_summed_by_name(name: str, config: Any) -> bool:
    return bool(config.qk_layernorm) and ("q_layernorm" in name or "k_layernorm" in name)


def reduction_of(name: str, parameter: Any, config: Any, heeds_always_sum: bool) -> Sync:
    """What Megatron's reduction does with this parameter, by all of its rules."""
    tagged = sync_of(parameter, config.sequence_parallel)
    if tagged is Sync.NONE and (
        is_summed_by_name(name, config)
        or (heeds_always_sum and getattr(parameter, ALWAYS_SUM_TAG, False))
    ):
        return Sync.SUM
    return tagged


def has_policy(parameter: Any) -> bool:
    """Whether someone chose this parameter's sync. If not, `Sync.NONE` says nothing about it."""
    return hasattr(parameter, _SUM_TAG) or hasattr(parameter, _AVERAGE_TAG)


def set_sync(parameter: Any, sync: Sync) -> None:
    setattr(parameter, _AVERAGE_TAG, sync is Sync.AVERAGE)
    setattr(parameter, _SUM_TAG, sync is Sync.SUM)
    setattr(parameter, _CHOSEN, True)


def averaged_by_a_patch(parameters: Iterable[Any]) -> list[Any]:
    """It is asked of all of them in every step, so it calls nothing."""
    chosen = [each for each in parameters if _CHOSEN in each.__dict__ and _PIN not in each.__dict__]
    return [each for each in chosen if getattr(each, _AVERAGE_TAG, False)]


def pin(parameter: Any, sync: Sync) -> None:
    """Set the user's own choice, which holds whether SP is on or not, until `unpin`."""
    fields = vars(parameter)
    fields.setdefault(_PIN, {tag: fields[tag] for tag in _PINNED if tag in fields})
    set_sync(parameter, sync)
    fields[ALWAYS_SUM_TAG] = sync is Sync.SUM


def is_pinned(parameter: Any) -> bool:
    return hasattr(parameter, _PIN)


def unpin(parameter: Any) -> None:
    if is_pinned(parameter):
        fields = vars(parameter)
        for tag in _PINNED:
            fields.pop(tag, None)
        fields.update(fields.pop(_PIN))
