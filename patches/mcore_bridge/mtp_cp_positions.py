"""Give multi-token prediction the right rotary positions under context parallelism.

An MTP layer of depth `k` rolls the rotary table by `k` tokens. Under CP that table is one rank's
two chunks, so the last `k` tokens of each get the positions of a distant chunk. The layer is handed
a table that its own roll turns into this rank's part of the whole table, rolled.
"""

import functools
import sys
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    faulty,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from . import _mtp, _zigzag

_CLASS = "MultiTokenPredictionLayer"
_FORWARD, _SHIFT = f"{_CLASS}.forward", f"{_CLASS}._shift_rope"
_TABLE = "rotary_pos_emb"


def _examine() -> Examination:
    """A fix needs other ranks, which a trial lacks, so anything but the fault is unknown."""
    rolled = _rolled_by_forward() if _mtp.OLD in sys.modules else _rolled_by_shift()
    if rolled != [1, 2, 3, 0]:
        return unknown(f"{_CLASS} is not known to roll the rotary table within each rank")
    return faulty("the rotary table is rolled within each rank")


@trial_of(_mtp.NEW, _SHIFT)
def _rolled_by_shift(shift: Any) -> Any:
    import torch

    with Trial(_SHIFT) as trial:
        config = Blank(context_parallel_size=2, position_embedding_type="mrope")
        layer = trial.instance(target(_mtp.NEW, _CLASS), config=config)
        return trial.copy(shift)(layer, torch.arange(4), 1).tolist()


@trial_of(_mtp.OLD, _FORWARD)
def _rolled_by_forward(forward: Any) -> Any:
    import torch

    tables = []
    with Trial(_FORWARD) as trial:
        config = Blank(context_parallel_size=2, position_embedding_type="mrope")
        layer = trial.instance(
            target(_mtp.OLD, _CLASS),
            config=config,
            layer_number=1,
            transformer_layer=Blank(self_attention=Blank(config=config)),
            _get_embeddings=lambda **_: [None] * 4,
            _get_inner_layer_kwargs=lambda *_: {},
            _proj_and_transformer_layer=lambda **given: tables.append(given[_TABLE]),
        )
        trial.copy(forward)(layer, None, None, None, None, **{_TABLE: torch.arange(4)})
        (table,) = tables
        return table.tolist()


def _roll(name: str, context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """`name` is that of the table among the arguments."""
    config = layer.config
    if config.context_parallel_size == 1:
        return wrapped(layer, *args, **kwargs)
    given = arguments(wrapped, layer, *args, **kwargs)
    packing, table = given.get("packed_seq_params"), given.get(name)
    looks_positions_up = config.position_embedding_type == "rope" and packing is not None
    if looks_positions_up or config.position_embedding_type not in ("rope", "mrope"):
        return wrapped(layer, *args, **kwargs)

    import torch
    from megatron.core import parallel_state

    if not isinstance(table, torch.Tensor):
        context.give_up(
            "MTP's rotary table has an unknown form, so its positions may change with CP"
        )
        return wrapped(layer, *args, **kwargs)
    if getattr(config, "cp_partition_mode", "zigzag") != "zigzag":
        context.stop("MTP rolls its positions within each CP rank. Use the zigzag partition")
        return wrapped(layer, *args, **kwargs)
    depth = given.get("depth") or given.get("layer_number") or layer.layer_number
    group = parallel_state.get_context_parallel_group()
    bounds = getattr(packing, "cu_seqlens_q", None)
    order = _zigzag.places(len(table), group.size(), bounds, table.device)
    own = _zigzag.gathered(table, order, group).roll(-depth, 0).index_select(0, order[group.rank()])
    context.note("shifted MTP's rotary positions across CP (was within each rank)", log=True)
    return call_with(wrapped, {name: own.roll(depth, 0)}, layer, *args, **kwargs)


def _hook(module: str, method: str, table: str, depth: str) -> Hook:
    takes = (table, depth, "packed_seq_params")
    return Hook(module, method, functools.partial(_roll, table), optional=True, takes=takes)


PATCH = Patch(
    name="mtp_cp_positions",
    fault="MTP gets wrong rotary positions at the end of each CP chunk",
    trigger="Multi-token prediction with CP > 1, on padded batches or with multimodal rope",
    symptom=Symptom(("direction",), needs=("CP", "MTP")),
    harm=Harm.ANOTHER_FORWARD,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    modules=(_mtp.PACKAGE,),
    probe=_mtp.probe,
    examine=_examine,
    hooks=(
        _hook(_mtp.OLD, _FORWARD, _TABLE, "layer_number"),
        _hook(_mtp.NEW, _SHIFT, "rope", "depth"),
    ),
)
