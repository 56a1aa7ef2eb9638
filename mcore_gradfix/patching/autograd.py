"""Give a computation a backward pass of our own."""

import functools
from collections.abc import Callable
from typing import Any


def with_backward(
    tensor: Any, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
) -> Any:
    """`forward(tensor)`, whose gradient goes through `backward` alone."""
    return _function().apply(tensor, forward, backward)


@functools.cache
def _function() -> Any:
    import torch

    class WithBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Any, run: Callable[[Any], Any], backward: Any) -> Any:
            ctx.run_backward = backward
            return run(tensor)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, None, None]:
            return ctx.run_backward(*grads), None, None

    return WithBackward
