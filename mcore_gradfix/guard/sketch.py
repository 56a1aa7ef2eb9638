"""A few elements of each tensor, read in one device operation and one copy to the host.

The positions depend only on the tensor's size and the step, so replicas are read alike and no
random number is drawn.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .inventory import Entry

WIDTH = 32
_MOST_TABLE_ROWS = 2**18
_PLAIN = (Tensor, nn.Parameter)
_MULTIPLIERS = np.cumprod(np.full(WIDTH, 0x9E3779B97F4A7C15, np.uint64))

Samples = NDArray[np.float32]


class Probe:
    """Views into some entries' tensors. They copy nothing, and can be read again."""

    def __init__(self, views: dict[int, tuple[Tensor, int]]) -> None:
        self.rows = list(views)
        self.counts = np.array([count for _, count in views.values()], np.int64)
        self._views = [view for view, _ in views.values()]
        self._folded = [place for place, view in enumerate(self._views) if view.dim() == 2]

    @classmethod
    def of_weights(cls, entries: Sequence[Entry], rows: Iterable[int], step: int) -> "Probe":
        chosen = ((row, entries[row]) for row in rows)
        return cls({row: _view(e.parameter, e.size, range(e.size), step) for row, e in chosen})

    @classmethod
    def of_gradients(cls, entries: Sequence[Entry], rows: Iterable[int], step: int) -> "Probe":
        views = {}
        for row in rows:
            entry = entries[row]
            if entry.kept and entry.is_table:
                views[row] = _table_view(entry.gradient, entry.kept, step)
            elif entry.kept:
                views[row] = _view(entry.gradient, entry.size, entry.kept, step)
        return cls(views)

    def read_into(self, table: Samples) -> None:
        """`table` has a row for each entry. A tensor with few elements is padded with zeros."""
        if not self.rows:
            return
        parts = list(self._views)
        for place in self._folded:
            # Copied first: the order of a sum, and so its last bit, depends on the alignment.
            parts[place] = parts[place].to(torch.float32, copy=True).sum(0)
        samples = np.zeros((len(parts), WIDTH), np.float32)
        samples[np.arange(WIDTH) < self.counts[:, None]] = torch.cat(parts).float().cpu().numpy()
        table[self.rows] = samples


def is_readable(tensor: Any, device: torch.device) -> bool:
    return type(tensor) in _PLAIN and tensor.device == device and tensor.is_contiguous()


def _view(tensor: Tensor, size: int, span: range, step: int) -> tuple[Tensor, int]:
    if span.start:
        tensor = tensor.view(-1)[span.start :]
    count = min(len(span), WIDTH)
    return tensor.as_strided((count,), (_stride(len(span), size, step),)), count


def _table_view(table: Tensor, span: range, step: int) -> tuple[Tensor, int]:
    """One column, whose rows `read` adds up in `WIDTH` bins: only a few may have a gradient."""
    width = table.shape[-1] if table.dim() > 1 else 1
    kept = table.view(-1)[span.start : span.stop]
    if len(span) < 2 * WIDTH * width:
        count = min(len(span), WIDTH)
        return kept.as_strided((count,), (_stride(len(span), width, step),)), count
    column = kept[step % width :: width * math.ceil(len(span) / width / _MOST_TABLE_ROWS)]
    return column[: len(column) // WIDTH * WIDTH].view(-1, WIDTH), WIDTH


@functools.lru_cache(maxsize=256)
def _stride(length: int, size: int, step: int) -> int:
    """Across nearly all of `length`, and coprime to `size`, so as not to stay in one column."""
    widest = (length - 1) // (WIDTH - 1)
    stride = widest - step % (widest // 8 + 1)
    while stride > 1 and math.gcd(stride, size) > 1:
        stride -= 1
    return max(1, stride)


def digests(samples: Samples) -> NDArray[np.int32]:
    """Of each row's exact bits, in 31 bits."""
    mixed = samples.view(np.uint32).astype(np.uint64) @ _MULTIPLIERS
    return (mixed >> np.uint64(33)).astype(np.int32)
