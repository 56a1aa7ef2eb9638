"""What torch optimizers hold on this rank, by its place in them, which a resume keeps."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..frameworks.pytorch import local


class OptimizerState(NamedTuple):
    rates: Mapping[str, Tensor]
    """Each group's learning rate, and the bounds of its schedule."""
    rest: Mapping[str, Tensor]


def state_of(optimizers: Iterable[Any]) -> OptimizerState:
    found = OptimizerState(rates := dict[str, Tensor](), rest := dict[str, Tensor]())
    groups = ((each, group) for each in optimizers for group in each.param_groups)
    for number, (optimizer, group) in enumerate(groups):
        settings = {key: each for key, each in group.items() if key != "params" and group["params"]}
        for key, value in _numbers(settings):
            (rates if "lr" in key.split("_") else rest)[f"{key} of group {number}"] = value
        for place, weight in enumerate(group["params"]):
            for key, value in _numbers({"master": weight, **optimizer.state.get(weight, {})}):
                rest[f"{key} of weight {place} in group {number}"] = value
    return found


def _numbers(values: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    for key, value in values.items():
        if isinstance(value, Tensor):
            yield str(key), local(value).detach().to("cpu", torch.double, copy=True).flatten()
        elif isinstance(value, int | float):
            yield str(key), torch.tensor([value], dtype=torch.double, device="cpu")
