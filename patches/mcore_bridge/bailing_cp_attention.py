"""Run Bailing's linear attention on whole sequences under context parallelism.

The layer knows nothing of CP: it runs its recurrence over one rank's two chunks as if they were
the sequence. Here each rank gathers the sequence, runs the recurrence, and keeps its own tokens.
"""

import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, mentions

_MODULE = "mcore_bridge.model.gpts.bailing_hybrid"
_SIGNS_OF_CP = ("cp_size", "context_parallel_size", "cp_group")


def _not_needed() -> str | None:
    layer = sys.modules[_MODULE].LinearAttention
    methods = (layer.forward, getattr(layer, "_forward_core_attention", None))
    if any(mentions(method, word) for method in methods for word in _SIGNS_OF_CP):
        return "this release's linear attention heeds CP"
    return None


def _attend(
    context: Context,
    wrapped: Any,
    layer: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    cu_seqlens: Any = None,
) -> Any:
    if layer.config.context_parallel_size == 1 or _not_needed():
        return wrapped(layer, query, key, value, attention_mask, cu_seqlens)

    import torch
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

    from mcore_bridge.utils import split_cp_inputs

    if getattr(layer.config, "cp_partition_mode", "zigzag") != "zigzag":
        context.warn("linear attention sees only this CP rank's tokens; use the zigzag partition")
        return wrapped(layer, query, key, value, attention_mask, cu_seqlens)
    group = layer.pg_collection.cp
    own = split_cp_inputs(
        torch.arange(len(query) * group.size(), device=query.device), cu_seqlens, 0
    )
    in_order = gather(own, group=group).argsort()
    whole = (gather(part.contiguous(), group=group)[in_order] for part in (query, key, value))
    context.note("ran linear attention on whole sequences (was one CP rank's tokens)", log=True)
    return wrapped(layer, *whole, attention_mask, cu_seqlens)[own]


PATCH = Patch(
    name="bailing_cp_attention",
    fault="Linear attention sees only its own CP rank's tokens",
    trigger="Bailing hybrid models with CP > 1",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, "LinearAttention._forward_core_attention", _attend),),
)
