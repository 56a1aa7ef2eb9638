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
    for number, optimizer in enumerate(optimizers):
        groups = [*enumerate(optimizer.param_groups)]
        weights = [weight for _, group in groups for weight in group["params"]]
        # ZeRO-3 fills a group only while it steps it. Elsewhere, an empty one is never stepped.
        for place, group in (each for each in groups if each[1]["params"] or not weights):
            for key, value in _numbers(group):
                kind = rates if "lr" in key.split("_") else rest
                kind[f"{key} of group {number}.{place}"] = value
        for place, weight in enumerate(weights or optimizer.state):
            for key, value in _numbers({"master": weight, **optimizer.state.get(weight, {})}):
                rest[f"{key} of weight {number}.{place}"] = value
    return found


def _numbers(values: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    for key, value in values.items():
        if isinstance(value, Tensor):
            yield str(key), local(value).detach().to("cpu", torch.double, copy=True).flatten()
        elif isinstance(value, int | float):
            yield str(key), torch.tensor([value], dtype=torch.double, device="cpu")
