"""A trainer whose loss function returns `(loss, metrics)`, as verl's did and NeMo-RL's does."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..harness.trainer import Trainer


class TrainerWithoutCount(Trainer):
    def _forward(self, numbers: Iterator[int], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        output, counting = super()._forward(numbers, model)

        def loss_func(losses: Tensor) -> tuple[Tensor, Tensor]:
            total, tokens, metrics = counting(losses)
            return total / tokens.clamp(min=1), metrics

        return output, loss_func
