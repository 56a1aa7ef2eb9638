"""Megatron hangs each auxiliary loss on an activation, through an autograd node that starts the
loss's backward pass. Scaling what that node emits leaves the logged value as it was."""

from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Context


def scale_attached_loss(context: Context, activation: Any, factor: Callable[[], Any]) -> None:
    """`factor` is called in the backward pass, and gives `None` to leave the loss as it is."""
    node = activation.grad_fn
    if node is None:
        return  # nothing below it is trained
    if "LossAutoScaler" not in node.name():
        context.give_up(f"cannot weight an auxiliary loss that is attached through {node.name()}")
        return

    def scale(grads: tuple[Any, Any], _: Any) -> tuple[Any, Any] | None:
        of_activation, of_loss = grads
        if of_loss is None or (weight := factor()) is None:
            return None
        return of_activation, of_loss * weight

    node.register_hook(scale)
