"""Where a rank's tokens lie in a packed batch, and which are padding, with no host sync.

A sequence is cut into 2 x CP chunks, and CP rank `r` has chunk `r` and the `r`th from the end.
"""

from typing import Any

from ...patching import Context, Hook, arguments, call_with, overridden

_has_made_a_mask = False


def has_made_a_mask() -> bool:
    """If so, the trainer gives its routers none of its own."""
    return _has_made_a_mask


def places(tokens: int, ranks: int, bounds: Any, device: Any) -> Any:
    """For each rank's `tokens`, their places in the whole batch. `bounds` are its sequences'."""
    import torch

    own = torch.arange(tokens, device=device)
    whole = torch.arange(2, device=device) * (tokens * ranks)
    # What lies past the last sequence is padding, and is cut like one more.
    local = torch.cat([whole[:1] if bounds is None else bounds.long(), whole[1:]]) // ranks
    sequence = torch.bucketize(own, local, right=True) - 1
    start, chunk = local[sequence], (local[sequence + 1] - local[sequence]) // 2
    rank = torch.arange(ranks, device=device)[:, None]
    skipped = torch.where(own - start < chunk, rank, 2 * ranks - 2 - rank)
    return start * ranks + skipped * chunk + own - start


def counts_tokens(model: Any) -> bool:
    """Whether the routers of a model, or of a layer, have a use for a padding mask."""
    config = model.config
    weights = config.moe_aux_loss_coeff
    has_loss = any(weights) if isinstance(weights, list | tuple) else weights
    has_use = has_loss or config.moe_z_loss_coeff or config.moe_router_enable_expert_bias
    return bool(model.training and config.num_moe_experts and has_use)


def padding_mask(model: Any, tokens: int, bounds: Any, lengths: Any) -> Any:
    """Of this rank's part of its CP rank's `tokens`. Each sample starts at its bound."""
    global _has_made_a_mask
    import torch

    _has_made_a_mask = True
    cp, tp = model.pg_collection.cp, model.pg_collection.tp
    if cp.size() == 1 or getattr(model.config, "cp_partition_mode", None) == "contiguous":
        own = torch.arange(tokens, device=bounds.device) + cp.rank() * tokens
    else:
        own = places(tokens, cp.size(), bounds, bounds.device)[cp.rank()]
    if model.config.sequence_parallel:
        own = own.chunk(tp.size())[tp.rank()]
    ends = bounds + torch.nn.functional.pad(lengths.to(bounds), (0, len(bounds) - len(lengths)))
    return (own >= ends[torch.bucketize(own, bounds, right=True) - 1])[None]


def _route(_: Context, wrapped: Any, router: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Quantile balancing refuses a mask, so only the z-loss, which comes first, is given it."""
    if router.routing_type != "quantile_balancing" or not _has_made_a_mask:
        return wrapped(router, *args, **kwargs)
    if (mask := arguments(wrapped, router, *args, **kwargs).get("padding_mask")) is None:
        return wrapped(router, *args, **kwargs)
    z_loss = router.apply_z_loss

    def masked(logits: Any, *_: Any, **__: Any) -> Any:
        return z_loss(logits, padding_mask=mask.reshape(-1))

    with overridden(router, "apply_z_loss", masked):
        return call_with(wrapped, {"padding_mask": None}, router, *args, **kwargs)


MASK_FOR_ANY_ROUTER = Hook(
    "megatron.core.transformer.moe.router", "TopKRouter.routing", _route, takes=("padding_mask",)
)
"""For a patch that makes masks."""
