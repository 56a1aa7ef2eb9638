"""Load a classification or reward head whole, without the padding that a vocabulary gets for TP.

To see it, give `megatron rlhf --rlhf_type rm` a saved reward model at TP=2.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments, call_with


def _split_tp(context: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, bridge, *args, **kwargs)
    is_whole = given.get("is_embedding") and given["tp_dim"] is None
    if not is_whole or len(given["hf_weight"]) % bridge.tp_size == 0:
        return wrapped(bridge, *args, **kwargs)
    context.note("loaded the head without padding it for TP", log=True)
    return call_with(wrapped, {"is_embedding": False}, bridge, *args, **kwargs)


PATCH = Patch(
    name="score_head_load",
    fault="A saved head is padded as if it were cut over TP, and loading it crashes",
    trigger="seq_cls and reward models whose number of labels is no multiple of TP",
    harm=Harm.CRASH,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    hooks=(
        Hook(
            "mcore_bridge.bridge.gpt_bridge",
            "GPTBridge._split_tp",
            _split_tp,
            takes=("hf_weight", "tp_dim", "is_embedding"),
        ),
    ),
)
