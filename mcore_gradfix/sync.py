"""How a replicated parameter's gradient is reduced over tensor-parallel ranks.

Megatron's `finalize_model_grads` decides that from attributes of the parameter. This is the one
place that knows them.
"""

import enum
from typing import Any

_AVERAGE_TAG = "average_gradients_across_tp_domain"
_SUM_TAG = "sequence_parallel"  # heeded only while the model uses sequence parallelism
ALWAYS_SUM_TAG = "sum_gradients_across_tp_domain"  # from megatron-core 0.21
TAGS = (_AVERAGE_TAG, _SUM_TAG)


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


def has_policy(parameter: Any) -> bool:
    """Whether someone chose this parameter's sync. If not, `Sync.NONE` says nothing about it."""
    return any(hasattr(parameter, tag) for tag in TAGS)


def set_sync(parameter: Any, sync: Sync) -> None:
    setattr(parameter, _AVERAGE_TAG, sync is Sync.AVERAGE)
    setattr(parameter, _SUM_TAG, sync is Sync.SUM)
