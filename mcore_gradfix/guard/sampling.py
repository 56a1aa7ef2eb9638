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

from .parameters import ParamInfo

SAMPLE_SIZE = 32
_MOST_EMBEDDING_ROWS = 2**18
_strided = Tensor.as_strided
_PLAIN = (Tensor, nn.Parameter)
_MULTIPLIERS = np.cumprod(np.full(SAMPLE_SIZE, 0x9E3779B97F4A7C15, np.uint64))

Samples = NDArray[np.float32]


class Sampler:
    """Views into some weights or gradients. They copy nothing, and can be read again."""

    def __init__(
        self,
        rows: list[int],
        views: list[Tensor],
        lengths: list[int],
        embeddings: Sequence[int] = (),
    ) -> None:
        """`lengths` are the numbers of elements that the views were chosen from."""
        self.rows, self._views = np.array(rows, np.intp), views
        self.counts = np.minimum(np.array(lengths, np.int64), SAMPLE_SIZE)
        self._folded = [place for place in embeddings if views[place].dim() == 2]

    @classmethod
    def of_weights(cls, params: Sequence[ParamInfo], rows: list[int], step: int) -> "Sampler":
        chosen = [params[row] for row in rows]
        views = [_strided(p.parameter, *_shape_and_stride(p.size, p.size, step)) for p in chosen]
        return cls(rows, views, [param.size for param in chosen])

    @classmethod
    def of_gradients(cls, params: Sequence[ParamInfo], rows: list[int], step: int) -> "Sampler":
        rows = [row for row in rows if params[row].owned]
        chosen = [params[row] for row in rows]
        views = [
            _embedding_view(p.gradient, p.owned, step)
            if p.is_embedding
            else _view(p.gradient, p.size, p.owned, step)
            for p in chosen
        ]
        embeddings = [place for place, param in enumerate(chosen) if param.is_embedding]
        return cls(rows, views, [len(param.owned) for param in chosen], embeddings)

    def read_into(self, out: Samples) -> None:
        """`out` has a row for each parameter. A tensor with few elements is padded with zeros."""
        if not self._views:
            return
        parts = list(self._views)
        for place in self._folded:
            # Copied first: the order of a sum, and so its last bit, depends on the alignment.
            parts[place] = parts[place].to(torch.float32, copy=True).sum(0)
        samples = np.zeros((len(parts), SAMPLE_SIZE), np.float32)
        is_sampled = np.arange(SAMPLE_SIZE) < self.counts[:, None]
        samples[is_sampled] = torch.cat(parts).float().cpu().numpy()
        out[self.rows] = samples


def is_readable(tensor: Any, device: torch.device) -> bool:
    return type(tensor) in _PLAIN and tensor.device == device and tensor.is_contiguous()


def _view(tensor: Tensor, size: int, span: range, step: int) -> Tensor:
    if span.start:
        tensor = tensor.view(-1)[span.start :]
    return _strided(tensor, *_shape_and_stride(len(span), size, step))


def _embedding_view(gradient: Tensor, span: range, step: int) -> Tensor:
    """One column, whose rows `read_into` adds up in bins: only a few may have a gradient."""
    width = gradient.shape[-1] if gradient.dim() > 1 else 1
    if len(span) < 2 * SAMPLE_SIZE * width:
        return _view(gradient, width, span, step)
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
