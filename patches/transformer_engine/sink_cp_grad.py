"""Count the gradient of learnable attention sinks once under all-to-all context parallelism.

Each CP rank computes the gradient of its own heads' sinks, and Transformer Engine gathers them, so
every rank has the whole. Megatron then adds the CP ranks' gradients, like any parameter's. Each
rank keeps only its own heads here.
"""

import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments, mentions

_MODULE = "transformer_engine.pytorch.attention.dot_product_attention.context_parallel"
_EXCHANGE = "flash_attn_a2a_communicate_softmax_offset"


def _not_needed() -> str | None:
    if mentions(getattr(sys.modules[_MODULE], _EXCHANGE, None), "all_gather_into_tensor"):
        return None
    return "this release does not gather the sinks' gradient"


def _exchange(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    whole = wrapped(*args, **kwargs)
    given = arguments(wrapped, *args, **kwargs)
    # The same function gathers each head's largest logit, which is a vector.
    if whole is None or given["before_attn"] or whole.dim() == 1 or _not_needed():
        return whole
    for rank, heads in enumerate(whole.chunk(given["cp_size"], given["h_dim"])):
        if rank != given["cp_group"].rank():
            heads.zero_()
    context.note("counted the gradient of attention sinks once (was once per CP rank)", log=True)
    return whole


PATCH = Patch(
    name="sink_cp_grad",
    fault="Learnable attention sinks get CP times their gradient",
    trigger="GPT-OSS with CP > 1",
    upstream=(),
    package="transformer-engine",
    affected=Releases("2.8.0", "2.21.0"),
    modules=("megatron.core.extensions.transformer_engine",),  # others may expect the whole
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, _EXCHANGE, _exchange),),
    found_by_feature=True,  # MindSpeed makes up a package of this name
)
