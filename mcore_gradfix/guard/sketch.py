"""A few elements of each tensor, read in one device operation and one copy to the host.

The positions depend only on the tensor's size and the step, so replicas are read alike and no
random number is drawn.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .inventory import Entry

WIDTH = 32
_MOST_TABLE_ROWS = 2**18
_strided = Tensor.as_strided
_PLAIN = (Tensor, nn.Parameter)
_MULTIPLIERS = np.cumprod(np.full(WIDTH, 0x9E3779B97F4A7C15, np.uint64))

Samples = NDArray[np.float32]


class Probe:
    """Views into some entries' tensors. They copy nothing, and can be read again."""

    def __init__(
        self, rows: list[int], views: list[Tensor], lengths: list[int], tables: Sequence[int] = ()
    ) -> None:
        """`lengths` are the numbers of elements that the views were chosen from."""
        self.rows, self._views = np.array(rows, np.intp), views
        self.counts = np.minimum(np.array(lengths, np.int64), WIDTH)
        self._folded = [place for place in tables if views[place].dim() == 2]

    @classmethod
    def of_weights(cls, entries: Sequence[Entry], rows: list[int], step: int) -> "Probe":
        chosen = [entries[row] for row in rows]
        views = [_strided(e.parameter, *_pattern(e.size, e.size, step)) for e in chosen]
        return cls(rows, views, [entry.size for entry in chosen])

    @classmethod
    def of_gradients(cls, entries: Sequence[Entry], rows: list[int], step: int) -> "Probe":
        rows = [row for row in rows if entries[row].kept]
        chosen = [entries[row] for row in rows]
        views = [
            _table_view(e.gradient, e.kept, step)
            if e.is_table
            else _view(e.gradient, e.size, e.kept, step)
            for e in chosen
        ]
        tables = [place for place, entry in enumerate(chosen) if entry.is_table]
        return cls(rows, views, [len(entry.kept) for entry in chosen], tables)

    def read_into(self, table: Samples) -> None:
        """`table` has a row for each entry. A tensor with few elements is padded with zeros."""
        if not self._views:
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


def _view(tensor: Tensor, size: int, span: range, step: int) -> Tensor:
    if span.start:
        tensor = tensor.view(-1)[span.start :]
    return _strided(tensor, *_pattern(len(span), size, step))


def _table_view(table: Tensor, span: range, step: int) -> Tensor:
    """One column, whose rows `read` adds up in `WIDTH` bins: only a few may have a gradient."""
    width = table.shape[-1] if table.dim() > 1 else 1
    if len(span) < 2 * WIDTH * width:
        return _view(table, width, span, step)
    kept = table.view(-1)[span.start : span.stop]
    column = kept[step % width :: width * math.ceil(len(span) / width / _MOST_TABLE_ROWS)]
    return column[: len(column) // WIDTH * WIDTH].view(-1, WIDTH)


@functools.lru_cache(maxsize=256)
def _pattern(length: int, size: int, step: int) -> tuple[tuple[int], tuple[int]]:
    """A shape and a stride.

    Across nearly all of `length`, and coprime to `size`, so as not to stay in one column.
    """
    widest = (length - 1) // (WIDTH - 1)
    stride = widest - step % (widest // 8 + 1)
    while stride > 1 and math.gcd(stride, size) > 1:
        stride -= 1
    return (min(length, WIDTH),), (max(1, stride),)


def digests(samples: Samples) -> NDArray[np.int32]:
    """Of each row's exact bits, in 31 bits."""
    mixed = samples.view(np.uint32).astype(np.uint64) @ _MULTIPLIERS
    return (mixed >> np.uint64(33)).astype(np.int32)
