"""Make the router's z-loss the mean over a micro-batch's tokens, however they are spread.

Each TP and CP rank takes the mean over its own tokens and divides by the number of ranks. Under
per-token loss that division has to be undone. Otherwise it is right only if padding is even,
and the patch adds an all-reduce of one number to each layer.
"""

import functools
import math
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    arguments,
    faulty,
    fixed,
    unknown,
)

from . import _router, _schedule

_weight = functools.partial(_router.upstream_weight, _router.Z_LOSS, 2)


def _examine() -> Examination:
    if _weight(per_token=False) != 1 / 2:
        return unknown(f"{_router.CLASS} is not known to divide its z-loss by TP x CP")
    heeds_padding = math.isclose(
        _weight(per_token=False, padded=True, uneven=True), 1 / 3, abs_tol=1e-6
    )
    if heeds_padding and _undoes_the_division():
        return fixed("this release weights every token alike")
    return _schedule.unless_it_makes_up(faulty("the router weights a token by its rank's count"))


def _undoes_the_division() -> bool:
    return _weight() == 1 / 2  # this rank's share of the tokens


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
    if per_token and _undoes_the_division():
        return attach()

    weight = (
        tokens := _router.z_loss_tokens(len(logits), padding_mask, logits.device)
    ) * group.size()
    if per_token:
        what = f"z-loss weighted by the micro-batch's tokens (removed /{group.size()})"
        _router.record(context, router, what)
    else:  # also without a mask, since another rank may have one
        weight = weight / _router.summed_over(group, tokens).clamp(min=1)
        if padding_mask is not None:
            what = "z-loss averaged over tokens, not over ranks (was uneven)"
            _router.record(context, router, what)
    return _router.with_weight(context, router, attach, lambda _: weight)


PATCH = Patch(
    name="moe_z_loss_tokens",
    fault="The router's z-loss is divided by TP x CP, or weights tokens by their rank's padding",
    trigger="MoE with z-loss and TP or CP, under per-token loss or with a padding mask",
    symptom=Symptom(("factor", "direction"), needs=("TP|CP", "z-loss")),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/1652",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(_router.hook(_router.Z_LOSS, _apply_z_loss),),
)
