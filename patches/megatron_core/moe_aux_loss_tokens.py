"""Under per-token loss, weight each balancing loss by all the tokens that it was computed from.

The TP and CP ranks each hold one term of a micro-batch's loss, and gradients are divided once by
the global token count. Every term therefore needs the whole micro-batch's count, not its own.

Through 0.18, a coefficient acted as 1/(TP x CP) of itself. That of `seq_aux_loss` was divided by
the micro-batch size too, and with a padding mask by that alone. On 0.19, with a mask, each acted as
TP x CP times itself. Rank 0 logs the factor. The logged loss stays as it was.
"""

import functools
import itertools
from typing import Any

from mcore_gradfix.frameworks.megatron import packing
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
)

from . import _router, _schedule

_GLOBAL_PATCH = "moe_global_aux_loss_dp"  # sets that loss's whole weight, when it is on


def _examine() -> Examination:
    cases = itertools.product(_router.BALANCING_LOSSES, (False, True))
    if all(_upstream_factor(kind, 2, 2, padded) == 1 for kind, padded in cases):
        return fixed("this release weights each loss by the tokens of all its ranks")
    return _schedule.unless_it_makes_up(faulty("the router weights a loss by other tokens"))


def _upstream_factor(kind: str, ranks: int, sequences: int, padded: bool) -> float | None:
    """Upstream's weight over the right one, or `None` if it varies with the padding."""
    weight = functools.partial(_router.upstream_weight, kind, ranks, sequences=sequences)
    factor = weight(padded=padded)
    return None if padded and weight(padded=True, uneven=True) != factor else factor


def _apply_loss(
    kind: str, context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any
) -> Any:
    attach = functools.partial(wrapped, router, *args, **kwargs)
    left_to_other_patch = kind == "global_aux_loss" and _GLOBAL_PATCH not in context.options.off
    is_in_use = kind in router.routing_type and router.get_aux_loss_coeff(kind)
    if not (is_in_use and router.calculate_per_token_loss):
        return attach()
    given = arguments(wrapped, router, *args, **kwargs)
    padded, group = given.get("with_padding_mask", False), router.tp_cp_group
    factor = _upstream_factor(kind, group.size(), given.get("bsz", 1), padded)
    if factor == 1 or left_to_other_patch:
        return attach()

    replicas = 1
    if kind == "global_aux_loss":
        # It stays divided by DP, as the user has asked, unless upstream was to sum it: it does so
        # for a padded batch, but a mask of ours must not change the loss's weight.
        is_summed = padded and factor is not None and not packing.has_made_a_mask()
        replicas = 1 if is_summed else router.tp_dp_cp_group.size() // group.size()
    what = f"{kind} weighted by the micro-batch's tokens ({_describe(factor)})"
    _router.record(context, router, what)
    return _router.with_weight(context, router, attach, lambda tokens: tokens.counted / replicas)


def _describe(factor: float | None) -> str:
    if factor is None:
        return "was uneven"
    return f"removed x{factor:g}" if factor > 1 else f"removed /{1 / factor:.4g}"


PATCH = Patch(
    name="moe_aux_loss_tokens",
    fault="The router's balancing losses are divided by TP x CP, and seq_aux_loss by the "
    "micro-batch size too",
    trigger="MoE with per-token loss",
    symptom=Symptom(("factor", "direction"), needs=("aux loss", "per-token loss")),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=tuple(
        f"https://github.com/NVIDIA/Megatron-LM/issues/{number}" for number in (1652, 5047, 5798)
    ),
    package="megatron-core",
    affected=Releases("0.16.0", "0.19.2"),
    examine=_examine,
    hooks=tuple(
        _router.hook(kind, functools.partial(_apply_loss, kind))
        for kind in _router.BALANCING_LOSSES
    ),
)
