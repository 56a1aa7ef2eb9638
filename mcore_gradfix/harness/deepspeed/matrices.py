"""A model of a few matrices, for optimizers. As in the linear model, no dtype rounds a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..accelerator import on_device
from .job import Place

_SHAPES = {"first": (11, 5), "bias": (7,), "cut": (11, 5), "last": (11, 5)}
"""Partitions are padded, and end inside a matrix. gloo gathers only matrices of one shape."""
_UNIT = 2.0**-6
THRESHOLD = 1.0
"""Of the gradient's norm. Only the last step is over it."""


def _whole_numbers(shape: Any, generator: torch.Generator) -> Tensor:
    return torch.randint(-3, 4, shape, generator=generator).float()


class _MatricesModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for name, shape in _SHAPES.items():
            self.register_parameter(name, nn.Parameter(_whole_numbers(shape, generator) / 4))

    def forward(self, place: Place) -> Tensor:
        generator = torch.Generator().manual_seed(place.seed)
        terms = (
            w.float() * on_device(_whole_numbers(w.shape, generator)) for w in self.parameters()
        )
        total = torch.stack([each.sum() for each in terms]).sum()
        return total * (place.weight * _UNIT + 0 * total.detach())  # a NaN in a weight shows


class Matrices:
    def build(self, replica: int | None) -> nn.Module:
        return _MatricesModel()

    def loss(self, call: Callable[..., Tensor], model: Any, place: Place) -> Tensor:
        return call(place)

    def name_in_whole(self, name: str, replica: int) -> str:
        return name
