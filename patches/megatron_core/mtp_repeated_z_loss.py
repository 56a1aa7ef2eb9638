"""Average a repeated MTP layer's z-loss over its depths, as its balancing loss is.

Upstream divides the number that it logs, after it has attached the loss undivided.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    target,
    unknown,
)

from . import _router
from ._attached import scale_attached_loss


def _examine() -> Examination:
    if target("megatron.core.transformer", "TransformerConfig.mtp_use_repeated_layer") is None:
        return fixed("this release cannot repeat an MTP layer")
    once, twice = (_router.upstream_weight(_router.Z_LOSS, 1, depths=n) for n in (1, 2))
    if twice == once:
        return faulty("each depth attaches the whole z-loss")
    if twice == once / 2:
        return fixed("this release divides it by the depths")
    return unknown(f"{_router.CLASS} weights a repeated layer's z-loss in an unknown way")


def _apply_z_loss(context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    logits, config = wrapped(router, *args, **kwargs), router.config
    is_repeated = router.is_mtp_layer and config.mtp_use_repeated_layer
    in_use = config.moe_z_loss_coeff and router.training and torch.is_grad_enabled()
    if in_use and is_repeated and (depths := config.mtp_num_layers or 1) > 1:
        _router.record(context, router, f"z-loss averaged over MTP's depths (removed x{depths})")
        scale_attached_loss(context, logits, lambda: 1 / depths)
    return logits


PATCH = Patch(
    name="mtp_repeated_z_loss",
    fault="A repeated MTP layer's z-loss is multiplied by the number of depths, on any layout",
    trigger="MoE with z-loss, mtp_use_repeated_layer and more than one MTP layer",
    symptom=Symptom(("factor", "direction"), needs=("MTP", "z-loss")),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/6748",),
    package="megatron-core",
    affected=Releases("0.17.1", "0.21.0"),
    examine=_examine,
    hooks=(_router.hook(_router.Z_LOSS, _apply_z_loss),),
)
