"""Give multi-token prediction the right rotary positions under context parallelism.

An MTP layer of depth `k` rolls the rotary table by `k` tokens. Under CP that table is one rank's
two chunks, so the last `k` tokens of each get the positions of a distant chunk. The layer is handed
a table that its own roll turns into this rank's part of the whole table, rolled.
"""

import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, mentions

_MODULE = "mcore_bridge.model.modules.mtp_layer"
_TABLE = "rotary_pos_emb"


def _not_needed() -> str | None:
    if mentions(sys.modules[_MODULE].MultiTokenPredictionLayer.forward, "roll"):
        return None
    return "this release does not roll the rotary table by itself"


def _forward(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    config, packing = layer.config, kwargs.get("packed_seq_params")
    looks_positions_up = config.position_embedding_type == "rope" and packing is not None
    has_table = config.position_embedding_type in ("rope", "mrope")
    if config.context_parallel_size == 1 or looks_positions_up or not has_table or _not_needed():
        return wrapped(layer, *args, **kwargs)

    import torch

    from mcore_bridge.utils import reconstruct_tensor_cp, split_cp_inputs

    table = kwargs.get(_TABLE)
    is_zigzag = getattr(config, "cp_partition_mode", "zigzag") == "zigzag"
    if not isinstance(table, torch.Tensor) or not is_zigzag:
        context.warn("MTP's rotary table has an unknown form, so its positions may change with CP")
        return wrapped(layer, *args, **kwargs)
    depth = kwargs.get("layer_number") or layer.layer_number
    whole = reconstruct_tensor_cp(table.contiguous(), packing, dim=0).roll(-depth, 0)
    own = split_cp_inputs(whole, getattr(packing, "cu_seqlens_q", None), 0)
    context.note("shifted MTP's rotary positions across CP (was within each rank)", log=True)
    return wrapped(layer, *args, **{**kwargs, _TABLE: own.roll(depth, 0)})


PATCH = Patch(
    name="mtp_cp_positions",
    fault="MTP gets wrong rotary positions at the end of each CP chunk",
    trigger="Multi-token prediction with CP > 1, on padded batches or with multimodal rope",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, "MultiTokenPredictionLayer.forward", _forward),),
)
