"""A layer that computes on the whole sequence gives every TP rank the complete gradient."""

from collections.abc import Iterable
from typing import Any

from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync, sync_of
from mcore_gradfix.patching import Context


def average_the_summed(context: Context, layer: str, params: Iterable[Any], config: Any) -> None:
    """Adapters follow their base weight, which is why frozen weights are retagged too."""
    tp = config.tensor_model_parallel_size
    summed = [p for p in params if tp > 1 and sync_of(p, config.sequence_parallel) is Sync.SUM]
    for parameter in summed:
        set_sync(parameter, Sync.AVERAGE)
    what = f"of {layer} averaged over TP, not summed (removed x{tp})"
    context.changed(what, sum(parameter.requires_grad for parameter in summed))
