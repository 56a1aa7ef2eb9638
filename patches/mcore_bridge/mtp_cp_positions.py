"""Give multi-token prediction the right rotary positions under context parallelism.

An MTP layer of depth `k` rolls the rotary table by `k` tokens. Under CP that table is one rank's
two chunks, so the last `k` tokens of each get the positions of a distant chunk. The layer is handed
a table that its own roll turns into this rank's part of the whole table, rolled.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    arguments,
    call_with,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from . import _zigzag

_MODULE, _CLASS = "mcore_bridge.model.modules.mtp_layer", "MultiTokenPredictionLayer"
_FORWARD = f"{_CLASS}.forward"
_TABLE = "rotary_pos_emb"


@trial_of(_MODULE, _FORWARD)
def _not_needed(forward: Any) -> None:
    """A fix needs other ranks, which a trial lacks, so anything but the fault is unknown."""
    import torch

    tables = []
    with Trial(_FORWARD) as trial:
        config = Blank(context_parallel_size=2, position_embedding_type="mrope")
        layer = trial.instance(
            target(_MODULE, _CLASS),
            config=config,
            layer_number=1,
            transformer_layer=Blank(self_attention=Blank(config=config)),
            _get_embeddings=lambda **_: [None] * 4,
            _get_inner_layer_kwargs=lambda *_: {},
            _proj_and_transformer_layer=lambda **given: tables.append(given[_TABLE]),
        )
        trial.copy(forward)(layer, None, None, None, None, **{_TABLE: torch.arange(4)})
        (table,) = tables
        if table.tolist() != [1, 2, 3, 0]:
            raise Unsupported(f"{_FORWARD} is not known to roll the rotary table within each rank")


def _forward(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    config = layer.config
    if config.context_parallel_size == 1:
        return wrapped(layer, *args, **kwargs)
    given = arguments(wrapped, layer, *args, **kwargs)
    packing, table = given.get("packed_seq_params"), given.get(_TABLE)
    looks_positions_up = config.position_embedding_type == "rope" and packing is not None
    if looks_positions_up or config.position_embedding_type not in ("rope", "mrope"):
        return wrapped(layer, *args, **kwargs)

    import torch
    from megatron.core import parallel_state

    is_zigzag = getattr(config, "cp_partition_mode", "zigzag") == "zigzag"
    if not isinstance(table, torch.Tensor) or not is_zigzag:
        context.give_up(
            "MTP's rotary table has an unknown form, so its positions may change with CP"
        )
        return wrapped(layer, *args, **kwargs)
    depth = given.get("layer_number") or layer.layer_number
    group = parallel_state.get_context_parallel_group()
    bounds = getattr(packing, "cu_seqlens_q", None)
    order = _zigzag.places(len(table), group.size(), bounds, table.device)
    own = _zigzag.gathered(table, order, group).roll(-depth, 0).index_select(0, order[group.rank()])
    context.note("shifted MTP's rotary positions across CP (was within each rank)", log=True)
    return call_with(wrapped, {_TABLE: own.roll(depth, 0)}, layer, *args, **kwargs)


PATCH = Patch(
    name="mtp_cp_positions",
    fault="MTP gets wrong rotary positions at the end of each CP chunk",
    trigger="Multi-token prediction with CP > 1, on padded batches or with multimodal rope",
    symptom=Symptom(("direction",), needs=("CP", "MTP")),
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, _FORWARD, _forward, takes=(_TABLE, "packed_seq_params", "layer_number")),),
)
