"""Make the router's z-loss the mean over a micro-batch's tokens, however they are spread.

Each TP and CP rank takes the mean over its own tokens and divides by the number of ranks. Under
per-token loss that division has to be undone. Otherwise it is right only if padding is even.
"""

import functools
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments, mentions

from . import _router

_METHOD = "apply_z_loss"


def _apply_z_loss(
    context: Context, wrapped: Any, router: Any, logits: Any, *args: Any, **kwargs: Any
) -> Any:
    import torch

    attach = functools.partial(wrapped, router, logits, *args, **kwargs)
    group = router.tp_cp_group
    in_use = router.config.moe_z_loss_coeff and router.training and torch.is_grad_enabled()
    if not in_use or group.size() == 1:
        return attach()
    padding_mask = arguments(wrapped, router, logits, *args, **kwargs).get("padding_mask")
    per_token = router.calculate_per_token_loss
    if _undoes_the_division(wrapped) if per_token else padding_mask is None:
        return attach()

    tokens = logits.shape[0] if padding_mask is None else (~padding_mask).sum()
    weight = tokens * group.size()
    if per_token:
        what = f"z-loss weighted by the micro-batch's tokens (removed /{group.size()})"
    else:
        what = "z-loss averaged over tokens, not over ranks (was uneven)"
        weight = weight / _router.summed_over(group, tokens).clamp(min=1)
    _router.record(context, router, what)
    return _router.with_weight(context, router, attach, weight)


def _undoes_the_division(method: Any) -> bool:
    """A wrong "no" costs only a needless log line, since the weight is set and not adjusted."""
    return mentions(method, "num_local_tokens")


PATCH = Patch(
    name="moe_z_loss_tokens",
    fault="The router's z-loss is divided by TP x CP, or weights tokens by their rank's padding",
    trigger="MoE with z-loss and TP or CP, under per-token loss or with a padding mask",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/1652",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    probe=functools.partial(_router.require_attached_in, _METHOD),
    hooks=(Hook(_router.MODULE, f"{_router.CLASS}.{_METHOD}", _apply_z_loss),),
)
