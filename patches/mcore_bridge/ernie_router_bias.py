"""Warn that ERNIE 4.5's router goes without its bias. **This patch only warns.**

The bias decides which experts a token gets. Megatron has one only for sigmoid routers, and ERNIE's
is a softmax. To add one would change the keys of Megatron's checkpoints. So the job trains the
model with a bias of zero, and exports it without one. To keep the bias, train with transformers,
as `swift sft` does.

To see it, run `mcore-gradfix check --against transformers` on ERNIE-4.5-21B-A3B's config.
"""

from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments

_BIAS = "moe_statics.e_score_correction_bias"


def _set_router(context: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, bridge, *args, **kwargs)
    if given["to_mcore"] and not bridge.config.moe_router_enable_expert_bias:
        saved = given["hf_state_dict"]
        if any(name.endswith(_BIAS) and saved[name].load().any() for name in saved):
            context.warn(
                f"Megatron drops this checkpoint's {_BIAS}, so tokens go to other experts than "
                "in transformers. To keep it, train with transformers, as `swift sft` does"
            )
    return wrapped(bridge, *args, **kwargs)


PATCH = Patch(
    name="ernie_router_bias",
    fault="The router's e_score_correction_bias is not loaded, on any layout. The patch only warns",
    trigger="ERNIE 4.5 MoE",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    hooks=(
        Hook(
            "mcore_bridge.bridge.gpt_bridge",
            "GPTBridge._set_router",
            _set_router,
            takes=("hf_state_dict", "to_mcore"),
        ),
    ),
)
