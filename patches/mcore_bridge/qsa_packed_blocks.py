"""Keep Qwen4-Exp's sparse attention to the keys that its indexer chose, in packed batches.

The indexer chooses blocks counted from each sequence's start. The kernel takes blocks counted from
the batch's start, and attends to all of any block that holds a chosen key. So a sequence that
starts off that grid sees up to twice the keys. Here each sequence is moved onto the grid for the
length of the kernel's call.
"""

import contextvars
import inspect
import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, Unsupported, arguments

_MODULE = "mcore_bridge.model.modules.kernels.qsa_kernels"
_KERNEL = "qsa_sparse_attention_thd"
_PARAMETERS = ["q", "k", "v", "indices", "scale", "block_size"]

_packing: contextvars.ContextVar[Any] = contextvars.ContextVar("packing", default=None)


def _probe() -> None:
    kernel = getattr(sys.modules[_MODULE], _KERNEL, None)
    if kernel is None or [*inspect.signature(kernel).parameters] != _PARAMETERS:
        raise Unsupported(f"{_MODULE}.{_KERNEL} does not take {', '.join(_PARAMETERS)}")


def _forward(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    """The kernel is not told where sequences start, but its caller is."""
    token = _packing.set(arguments(wrapped, *args, **kwargs).get("packed_seq_params"))
    try:
        return wrapped(*args, **kwargs)
    finally:
        _packing.reset(token)


def _attend(
    context: Context,
    wrapped: Any,
    q: Any,
    k: Any,
    v: Any,
    indices: Any,
    scale: Any,
    block_size: int,
) -> Any:
    import torch

    packing = _packing.get()
    padded = getattr(packing, "cu_seqlens_q_padded", None)
    bounds: Any = getattr(packing, "cu_seqlens_q", None) if padded is None else padded
    *starts, end = [0] if bounds is None else bounds.tolist()
    if end != len(q) or not any(start % block_size for start in starts):
        return wrapped(q, k, v, indices, scale, block_size)

    lengths = bounds.diff().long()
    gaps = -lengths % block_size
    shifts = (gaps.cumsum(0) - gaps).repeat_interleave(lengths, output_size=end)
    places = torch.arange(end, device=q.device) + shifts
    room = end + len(starts) * (block_size - 1)

    def spread(rows: Any, fill: int) -> Any:
        return rows.new_full((room, *rows.shape[1:]), fill).index_copy(0, places, rows)

    # A query's keys are in its own sequence, so they move as far as it does.
    moved = torch.where(indices < 0, indices, indices + shifts[:, None].to(indices.dtype))
    context.note("kept sparse attention to the chosen keys of packed sequences", log=True)
    attended = wrapped(
        spread(q, 0), spread(k, 0), spread(v, 0), spread(moved, -1), scale, block_size
    )
    return attended.index_select(0, places)


PATCH = Patch(
    name="qsa_packed_blocks",
    fault="Sparse attention sees keys that its indexer did not choose, so a sequence's gradient "
    "depends on where it was packed",
    trigger="Qwen4-Exp on packed batches, with a sequence longer than the indexer's budget",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    probe=_probe,
    hooks=(
        Hook(_MODULE, "QSASparseCoreAttention.forward", _forward),
        Hook(_MODULE, _KERNEL, _attend),
    ),
)
