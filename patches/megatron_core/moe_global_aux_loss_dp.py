"""Sum `global_aux_loss` over data-parallel ranks, which each hold one term of it.

It is already normalised by the tokens of all ranks, and the gradient reduction then averages it
again. Without a padding mask, each rank also takes the others to have as many tokens as it has.

To keep a coefficient that was tuned without the patch, divide it by DP.
"""

import functools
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

from . import _router

_KIND = "global_aux_loss"


def _examine() -> Examination:
    weight = _router.upstream_weight(_KIND, 1, per_token=False, dp=2)
    if weight == 1:
        return faulty("the router does not allow for the average over the data-parallel ranks")
    if weight == 2 and _sums_over_dp_per_token(False) and _sums_over_dp_per_token(True):
        return fixed("this release sums it over the data-parallel ranks")
    return unknown(f"{_router.CLASS} weights {_KIND} in a way that we do not know")


def _sums_over_dp_per_token(padded: bool) -> bool:
    """Before 0.20 an in-place all-reduce turns a padded batch's "local" count into the group's."""
    return _router.upstream_weight(_KIND, 1, padded=padded, dp=2) == 2


def _apply_loss(context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any) -> Any:
    attach = functools.partial(wrapped, router, *args, **kwargs)
    if _KIND not in router.routing_type or not router.get_aux_loss_coeff(_KIND):
        return attach()
    given = arguments(wrapped, router, *args, **kwargs)
    everyone, padded = router.tp_dp_cp_group, given.get("with_padding_mask", False)
    dp, per_token = everyone.size() // router.tp_cp_group.size(), router.calculate_per_token_loss
    is_affected = dp > 1 and not (per_token and _sums_over_dp_per_token(padded))
    if is_affected:
        what = f"global_aux_loss summed over DP, not averaged (removed /{dp})"
        _router.record(context, router, what)

    def weight(tokens: _router.Tokens) -> Any:
        by_the_true_count = (tokens.assumed / tokens.counted.clamp(min=1)) ** 2
        return by_the_true_count * (tokens.counted if per_token else dp)

    return _router.with_weight(context, router, attach, weight)


PATCH = Patch(
    name="moe_global_aux_loss_dp",
    fault="global_aux_loss is divided by the data-parallel size",
    trigger="MoE with global_aux_loss and DP > 1",
    symptom=Symptom(("factor", "direction"), needs=("DP", "global_aux_loss")),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/3672",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(_router.hook(_KIND, _apply_loss),),
)
