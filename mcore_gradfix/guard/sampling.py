"""A few elements of each tensor, read in a few device operations and one copy to the host.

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

from .parameters import ParamInfo

SAMPLE_SIZE = 32
_MOST_EMBEDDING_ROWS = 2**18
_PLACES = np.arange(SAMPLE_SIZE)
_strided = Tensor.as_strided
_PLAIN = (Tensor, nn.Parameter)
_MULTIPLIERS = np.cumprod(np.full(SAMPLE_SIZE, 0x9E3779B97F4A7C15, np.uint64))

Samples = NDArray[np.float32]


def read_weights(params: Sequence[ParamInfo], step: int) -> tuple[Samples, NDArray[np.int64]]:
    """Each one's samples, padded with zeros, and their number."""
    counts = np.minimum(np.array([param.size for param in params], np.int64), SAMPLE_SIZE)
    samples = np.zeros((len(params), SAMPLE_SIZE), np.float32)
    if params:
        views = [_strided(p.parameter, *_shape_and_stride(p.size, p.size, step)) for p in params]
        samples[counts[:, None] > _PLACES] = torch.cat(views).float().cpu().numpy()
    return samples, counts


class GradientSampler:
    """It copies nothing, and can be read again.

    Megatron keeps gradients in a few flat buffers, and one index into each costs far less than a
    view of every gradient.
    """

    def __init__(self, params: Sequence[ParamInfo], rows: list[int], step: int) -> None:
        columns: dict[int, Tensor] = {}
        by_buffer: dict[tuple[int, torch.dtype], list[tuple[int, int, int, int]]] = {}
        for row in rows:
            param = params[row]
            gradient, span, size = param.gradient, param.owned, param.size
            if param.is_embedding:
                size = gradient.shape[-1] if gradient.dim() > 1 else 1
            if param.is_embedding and len(span) >= 2 * SAMPLE_SIZE * max(1, size):
                columns[row] = _binned_column(gradient, size, span, step)
            elif span:
                (count,), (stride,) = _shape_and_stride(len(span), size, step)
                base = gradient._base
                by_buffer.setdefault(
                    (id(gradient if base is None else base), gradient.dtype), []
                ).append((row, gradient.storage_offset() + span.start, stride, count))
        self._columns = list(columns.values())
        self._buffers: list[tuple[Tensor, Tensor]] = []
        placed, is_sampled = [], []
        for entries in by_buffer.values():
            of_buffer, first, strides, counts = np.array(entries, np.int64).T[:, :, None]
            index = first + strides * np.minimum(_PLACES, counts - 1)
            flat = _strided(params[entries[0][0]].gradient, (int(index.max()) + 1,), (1,), 0)
            self._buffers.append((flat, torch.from_numpy(index.ravel()).to(flat.device)))
            placed += of_buffer.ravel().tolist()
            is_sampled.append(counts > _PLACES)
        self._rows = [*placed, *columns]
        self._is_sampled = np.concatenate([*is_sampled, np.ones((len(columns), SAMPLE_SIZE), bool)])

    def read_into(self, out: Samples) -> None:
        """`out` has a row for each parameter. A tensor with few elements is padded with zeros."""
        parts = [flat.index_select(0, index).float() for flat, index in self._buffers]
        # Copied first: the order of a sum, and so its last bit, depends on the alignment.
        parts += (column.to(torch.float32, copy=True).sum(0) for column in self._columns)
        if parts:
            samples = torch.cat(parts).cpu().numpy().reshape(-1, SAMPLE_SIZE)
            out[self._rows] = np.where(self._is_sampled, samples, 0)


def is_readable(tensor: Any, device: torch.device) -> bool:
    return type(tensor) in _PLAIN and tensor.device == device and tensor.is_contiguous()


def _binned_column(gradient: Tensor, width: int, span: range, step: int) -> Tensor:
    """One column of an embedding, whose rows are added up in bins: few may have a gradient."""
    owned = gradient.view(-1)[span.start : span.stop]
    column = owned[step % width :: width * math.ceil(len(span) / width / _MOST_EMBEDDING_ROWS)]
    return column[: len(column) // SAMPLE_SIZE * SAMPLE_SIZE].view(-1, SAMPLE_SIZE)


@functools.lru_cache(maxsize=256)
def _shape_and_stride(length: int, size: int, step: int) -> tuple[tuple[int], tuple[int]]:
    """Across nearly all of `length`, and coprime to `size`, so as not to stay in one column."""
    widest = (length - 1) // (SAMPLE_SIZE - 1)
    stride = widest - step % (widest // 8 + 1)
    while stride > 1 and math.gcd(stride, size) > 1:
        stride -= 1
    return (min(length, SAMPLE_SIZE),), (max(1, stride),)


def digests(samples: Samples) -> NDArray[np.int32]:
    """Of each row's exact bits, in 31 bits."""
    mixed = samples.view(np.uint32).astype(np.uint64) @ _MULTIPLIERS
    return (mixed >> np.uint64(33)).astype(np.int32)
