"""Give an auxiliary loss the weight that we choose, where Megatron's router attaches it.

The router hangs each loss on an activation, through an autograd node that starts the loss's
backward pass. Scaling what that node emits leaves the logged value as it was.
"""

import sys
from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Context, Unsupported, mentions, overridden

MODULE, CLASS = "megatron.core.transformer.moe.router", "TopKRouter"
_PER_TOKEN = "calculate_per_token_loss"


def method(name: str) -> Any:
    return getattr(getattr(sys.modules[MODULE], CLASS, None), name, None)


def require_attached_in(name: str) -> None:
    if not mentions(method(name), "MoEAuxLossAutoScaler", _PER_TOKEN):
        raise Unsupported(f"{CLASS}.{name} is not known to attach a loss")


def counts_the_group_if_padded() -> bool:
    """Before 0.20 an in-place all-reduce turns the "local" token count into the group's."""
    counter = getattr(sys.modules[MODULE], "get_tokens_per_expert_and_token_count", None)
    return not mentions(counter, "clone")


def routed_tokens(router: Any, routing_map: Any, padded: bool) -> Any:
    """How many of this rank's tokens are not padding."""
    return routing_map.sum() // router.topk if padded else routing_map.shape[0]


def summed_over(group: Any, tokens: Any) -> Any:
    """Without padding the count is a plain number, the same on every rank."""
    import torch

    if not isinstance(tokens, torch.Tensor):
        return tokens * group.size()
    total = tokens.clone()
    if group.size() > 1:
        torch.distributed.all_reduce(total, group=group)
    return total


def record(context: Context, router: Any, what: str) -> None:
    if router.weight.requires_grad:
        context.changed_in(router, f"of routers: {what}", router.parameters())
    else:  # as under LoRA, where the loss still reaches the layers below
        context.note(what, log=True)


def with_weight(context: Context, router: Any, attach: Callable[[], Any], weight: Any) -> Any:
    """Upstream's own weight is switched off, so that nothing is corrected twice."""
    with overridden(router, _PER_TOKEN, False):
        activation = attach()
    node = activation.grad_fn
    if node is None:
        return activation  # nothing below the router is trained
    if "MoEAuxLossAutoScaler" not in node.name():
        context.warn(f"cannot weight an auxiliary loss that is attached through {node.name()}")
        return activation

    def scale_the_loss(grads: tuple[Any, Any], _: Any) -> tuple[Any, Any]:
        of_activation, of_loss = grads
        return of_activation, None if of_loss is None else of_loss * weight

    node.register_hook(scale_the_loss)
    return activation
