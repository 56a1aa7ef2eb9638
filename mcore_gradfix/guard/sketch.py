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
_PLAIN = (Tensor, nn.Parameter)
_MULTIPLIERS = np.cumprod(np.full(WIDTH, 0x9E3779B97F4A7C15, np.uint64))

Samples = NDArray[np.float32]


class Probe:
    """Views into one tensor for each entry. They copy nothing, and can be read again."""

    def __init__(self, views: Sequence[Tensor | None], counts: Sequence[int]) -> None:
        self._views = [view for view in views if view is not None]
        self._folded = [row for row, view in enumerate(self._views) if view.dim() == 2]
        self.counts = np.array(counts, np.int64)
        """How many samples each has, or -1 if it cannot be read."""

    @classmethod
    def of_weights(cls, entries: Sequence[Entry], step: int, device: torch.device) -> "Probe":
        spans = ((each.parameter, each.size, range(each.size), False) for each in entries)
        return cls._of([_view(*span, step, device) for span in spans])

    @classmethod
    def of_gradients(cls, entries: Sequence[Entry], step: int, device: torch.device) -> "Probe":
        spans = ((each.gradient, each.size, each.kept, each.is_table) for each in entries)
        return cls._of([_view(*span, step, device) for span in spans])

    @classmethod
    def _of(cls, found: list[tuple[Tensor | None, int]]) -> "Probe":
        return cls([view for view, _ in found], [count for _, count in found])

    def read(self) -> Samples:
        """A row for each entry, padded with zeros."""
        samples = np.zeros((len(self.counts), WIDTH), np.float32)
        parts = list(self._views)
        for row in self._folded:
            # Copied first: the order of a sum, and so its last bit, depends on the alignment.
            parts[row] = parts[row].to(torch.float32, copy=True).sum(0)
        if parts:
            samples[self.filled] = torch.cat(parts).float().cpu().numpy()
        return samples

    @property
    def filled(self) -> NDArray[np.bool_]:
        return np.arange(WIDTH) < self.counts[:, None]


def _view(
    tensor: Any, size: int, span: range, is_table: bool, step: int, device: torch.device
) -> tuple[Tensor | None, int]:
    if tensor is None or not span:
        return None, 0
    if type(tensor) not in _PLAIN or tensor.device != device or not tensor.is_contiguous():
        return None, -1
    if is_table:
        return _table_view(tensor, span, step)
    if span.start:
        tensor = tensor.view(-1)[span.start :]
    length = len(span)
    count = min(length, WIDTH)
    return tensor.as_strided((count,), (_stride(length, size, step),)), count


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
