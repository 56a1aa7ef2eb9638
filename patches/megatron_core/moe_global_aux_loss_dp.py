"""Sum `global_aux_loss` over data-parallel ranks, which each hold one term of it.

It is already normalised by the tokens of all ranks, and the gradient reduction then averages it
again. Opt-in, because people have tuned their coefficients to the result.
"""

import functools
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, Unsupported, arguments, mentions

from . import _router

_METHOD = "_apply_global_aux_loss"


def _probe() -> None:
    _router.require_attached_in("attach_and_log_load_balancing_loss")
    sizes = ("size", "get_world_size", "get_data_parallel_world_size")
    if any(mentions(_router.method(_METHOD), size) for size in sizes):
        raise Unsupported(f"{_router.CLASS}.{_METHOD} may already scale by a group's size")


def _apply_loss(context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any) -> Any:
    attach = functools.partial(wrapped, router, *args, **kwargs)
    if not router.get_aux_loss_coeff("global_aux_loss"):
        return attach()
    given = arguments(wrapped, router, *args, **kwargs)
    everyone, padded = router.tp_dp_cp_group, given.get("with_padding_mask", False)
    dp, per_token = everyone.size() // router.tp_cp_group.size(), router.calculate_per_token_loss
    is_affected = dp > 1 and not (per_token and padded and _router.counts_the_group_if_padded())
    if not context.is_on:
        if is_affected:
            context.warn(
                f"global_aux_loss is divided by {dp}, the data-parallel size. To fix it, use "
                f"apply(enable={context.name!r}) and divide a tuned coefficient by {dp}; to keep "
                f"it, use apply(skip={context.name!r})",
                log=everyone.rank() == 0,
            )
        return attach()

    if is_affected:
        what = f"global_aux_loss summed over DP, not averaged (removed /{dp})"
        _router.record(context, router, what)
    if not per_token:
        return _router.with_weight(context, router, attach, dp)
    tokens = _router.routed_tokens(router, given["routing_map"], padded)
    return _router.with_weight(context, router, attach, _router.summed_over(everyone, tokens))


PATCH = Patch(
    name="moe_global_aux_loss_dp",
    fault="global_aux_loss is divided by the data-parallel size",
    trigger="MoE with global_aux_loss and DP > 1",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/3672",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    probe=_probe,
    hooks=(Hook(_router.MODULE, f"{_router.CLASS}.{_METHOD}", _apply_loss),),
    opt_in=True,
)
