"""Keep Qwen4-Exp's sparse attention to the keys that its indexer chose, in packed batches.

The indexer chooses blocks counted from each sequence's start. The kernel takes blocks counted from
the batch's start, and attends to all of any block that holds a chosen key. So a sequence that
starts off that grid sees up to twice the keys. Here each sequence is moved onto the grid for the
length of the kernel's call, at the cost of one copy of its inputs.

The fault hits a sequence that is longer than `indexer_budget`, on one rank too. With the patch, the
forward pass matches transformers'.
"""

import contextvars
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
    fixed,
    is_as_measured,
    unknown,
)

_MODULE = "mcore_bridge.model.modules.kernels.qsa_kernels"
_KERNEL = "qsa_sparse_attention_thd"
_PARAMETERS = ("q", "k", "v", "indices", "block_size")

_packing: contextvars.ContextVar[Any] = contextvars.ContextVar("packing", default=None)


def _examine() -> Examination:
    if is_as_measured(_MODULE, _KERNEL, "5f406f573b-d90754"):
        return fixed("this release tells its kernel where each sequence starts")
    if is_as_measured(_MODULE, _KERNEL, "434f97c63b-5f7ef2"):
        return faulty("the kernel is not told where each sequence starts")
    return unknown(f"{_KERNEL} is not the code in which the fault was measured")


def _forward(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    """The kernel is not told where sequences start, but its caller is."""
    token = _packing.set(arguments(wrapped, *args, **kwargs).get("packed_seq_params"))
    try:
        return wrapped(*args, **kwargs)
    finally:
        _packing.reset(token)


def _attend(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    packing = _packing.get()
    padded = getattr(packing, "cu_seqlens_q_padded", None)
    bounds: Any = getattr(packing, "cu_seqlens_q", None) if padded is None else padded
    if bounds is None or len(bounds) <= 2:
        return wrapped(*args, **kwargs)

    given = arguments(wrapped, *args, **kwargs)
    q, k, v, indices, block_size = (given[name] for name in _PARAMETERS)
    # The bounds stay on the device, so there is room for the widest gaps that they could leave.
    bounds, tokens = bounds.long(), torch.arange(len(q), device=q.device)
    gaps = -bounds.diff() % block_size
    sequence = torch.bucketize(tokens, bounds[1:-1], right=True)
    shifts = (gaps.cumsum(0) - gaps)[sequence] * (bounds[-1] == len(q))
    places, room = tokens + shifts, len(q) + len(gaps) * (block_size - 1)

    def spread(rows: Any, fill: int) -> Any:
        return rows.new_full((room, *rows.shape[1:]), fill).index_copy(0, places, rows)

    # A query's keys are in its own sequence, so they move as far as it does.
    moved = torch.where(indices < 0, indices, indices + shifts[:, None].to(indices.dtype))
    context.note("kept sparse attention to the chosen keys of packed sequences", log=True)
    inputs = {"q": spread(q, 0), "k": spread(k, 0), "v": spread(v, 0), "indices": spread(moved, -1)}
    attended = call_with(wrapped, inputs, *args, **kwargs)
    return attended.index_select(0, places)


PATCH = Patch(
    name="qsa_packed_blocks",
    fault="Sparse attention sees keys that its indexer did not choose, so a sequence's gradient "
    "depends on where it was packed",
    trigger="Qwen4-Exp on packed batches, with a sequence longer than the indexer's budget",
    symptom=Symptom(("direction",), needs=("qwen4_exp",)),
    harm=Harm.ANOTHER_FORWARD,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    examine=_examine,
    hooks=(
        Hook(_MODULE, "QSASparseCoreAttention.forward", _forward, takes=("packed_seq_params",)),
        Hook(_MODULE, _KERNEL, _attend, takes=_PARAMETERS),
    ),
)
