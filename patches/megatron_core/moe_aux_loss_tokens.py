"""Under per-token loss, weight each balancing loss by all the tokens that it was computed from.

The TP and CP ranks each hold one term of a micro-batch's loss, and gradients are divided once by
the global token count. Every term therefore needs the whole micro-batch's count, not its own.
"""

import functools
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments, mentions

from . import _router

_ATTACH = "attach_and_log_load_balancing_loss"
_KINDS = ("aux_loss", "seq_aux_loss", "global_aux_loss")
_GLOBAL_PATCH = "moe_global_aux_loss_dp"  # sets that loss's whole weight, when it is on


def _not_needed() -> str | None:
    if mentions(_router.method(_ATTACH), "all_reduce"):
        return "this release sums the token count over the ranks"
    return None


def _upstream_factor(ranks: int, sequences: int, padded: bool) -> float | None:
    """Upstream's weight over the right one, or `None` if it varies with the padding."""
    if _not_needed():
        return 1
    if padded and ranks > 1 and not _router.counts_the_group_if_padded():
        return None
    counted = 1 if padded else 1 / ranks
    scales_by_ranks = mentions(_router.method(_ATTACH), "size")  # from 0.19
    return counted * ranks if scales_by_ranks else counted / sequences


def _apply_loss(
    kind: str, context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any
) -> Any:
    attach = functools.partial(wrapped, router, *args, **kwargs)
    left_to_other_patch = kind == "global_aux_loss" and _GLOBAL_PATCH not in context.options.off
    if not router.calculate_per_token_loss or not router.get_aux_loss_coeff(kind):
        return attach()
    given = arguments(wrapped, router, *args, **kwargs)
    padded, group = given.get("with_padding_mask", False), router.tp_cp_group
    factor = _upstream_factor(group.size(), given.get("bsz", 1), padded)
    if factor == 1 or left_to_other_patch:
        return attach()

    if kind == "global_aux_loss" and padded and factor is not None:
        group = router.tp_dp_cp_group  # as upstream counts here, which happens to be right for DP
    tokens = _router.summed_over(group, _router.routed_tokens(router, given["routing_map"], padded))
    what = f"{kind} weighted by the micro-batch's tokens ({_describe(factor)})"
    _router.record(context, router, what)
    return _router.with_weight(context, router, attach, tokens)


def _describe(factor: float | None) -> str:
    if factor is None:
        return "was uneven"
    return f"removed x{factor:g}" if factor > 1 else f"removed /{1 / factor:g}"


PATCH = Patch(
    name="moe_aux_loss_tokens",
    fault="The router's balancing losses are divided by TP x CP, and seq_aux_loss by the "
    "micro-batch size too",
    trigger="MoE with per-token loss",
    upstream=tuple(
        f"https://github.com/NVIDIA/Megatron-LM/issues/{number}" for number in (1652, 5047, 5798)
    ),
    package="megatron-core",
    affected=Releases("0.16.0", "0.19.2"),
    probe=functools.partial(_router.require_attached_in, _ATTACH),
    not_needed=_not_needed,
    hooks=tuple(
        Hook(_router.MODULE, f"{_router.CLASS}._apply_{kind}", functools.partial(_apply_loss, kind))
        for kind in _KINDS
    ),
)
