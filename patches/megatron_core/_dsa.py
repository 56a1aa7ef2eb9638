"""How many tokens the sparse-attention indexer's loss is a mean of.

The output that the loss is attached to does not tell: MindSpeed's is `[tokens, heads, width]` for a
packed batch, where Megatron's is `[length, batch, width]`. Both queries end in heads and width.
"""

import contextvars
import math
from typing import Any

from mcore_gradfix.patching import Context, Hook

MODULE = "megatron.core.transformer.experimental_attention_variant.dsa"
SCALER = "DSAIndexerLossAutoScaler"

tokens: contextvars.ContextVar[int | None] = contextvars.ContextVar("tokens", default=None)
"""On this rank, during a call of the attention layer. Zero if its loss has no coefficient."""


def counting_hook(optional: bool = False) -> Hook:
    """Not on `forward`, which MindSpeed replaces and mcore-bridge overrides."""
    return Hook(MODULE, "DSAttention.__call__", _call, optional)


def _call(_: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    shape = getattr(args[0] if args else kwargs.get("query"), "shape", ())
    count = math.prod(shape[:-2]) if len(shape) in (3, 4) else None
    token = tokens.set(count if getattr(layer.config, "dsa_indexer_loss_coeff", None) else 0)
    try:
        return wrapped(layer, *args, **kwargs)
    finally:
        tokens.reset(token)
