"""What each backward pass of one step gives a few elements of each parameter.

They are read as autograd delivers them, before the framework can lose or repeat any.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .sampling import SAMPLE_SIZE, _shape_and_stride

BINS = 8
"""The last has every further micro-batch too."""


def positions(size: int) -> range:
    (count,), (stride,) = _shape_and_stride(size, size, 0)
    return range(0, count * stride, stride)


def sample(flat: Tensor, at: range) -> Tensor:
    return flat[at.start : at.stop : at.step]


class MicroBatches:
    def __init__(self, sizes: Mapping[Any, int], device: Any) -> None:
        """`sizes` is by parameter, since ZeRO-3 keeps the tensor itself empty."""
        shape = BINS, len(sizes), SAMPLE_SIZE
        self.samples = torch.zeros(shape, dtype=torch.float32, device=device)
        self.count = 0
        self.unreadable: set[int] = set()
        """Rows of `samples`."""
        self._is_open = False
        self._arrived: dict[int, Tensor] = {}
        self._hooks = [
            hook
            for row, (parameter, size) in enumerate(sizes.items())
            for hook in (
                parameter.register_hook(functools.partial(self._read, row, positions(size))),
                parameter.register_post_accumulate_grad_hook(functools.partial(self._keep, row)),
            )
        ]

    def begin_next(self) -> None:
        self._is_open = False

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _read(self, row: int, at: range, grad: Tensor | None) -> None:
        try:
            if grad is not None:
                self._arrived[row] = sample(grad.detach().reshape(-1), at).to(
                    self.samples, copy=True
                )
        except Exception:  # a sparse gradient, or another kind of tensor: the job must go on
            self.unreadable.add(row)

    def _keep(self, row: int, _: Any) -> None:
        """Only now, since `torch.autograd.grad` computes a gradient that is not accumulated."""
        if (arrived := self._arrived.pop(row, None)) is not None:
            self.count, self._is_open = self.count + (not self._is_open), True
            self.samples[min(self.count, BINS) - 1, row, : len(arrived)] += arrived
