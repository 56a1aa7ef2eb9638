"""Keep Qwen3-VL-MoE's output layer apart from its embedding, as the top of its config says.

transformers 5 goes by that entry, and saves its own default, `true`, in `text_config`. mcore-bridge
goes by `text_config`. It then ties the two, and never loads the trained output layer.

A run that had the fault has no output layer in its checkpoints. To go on with it, skip this patch.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    live_instances,
    target,
)

_MODULE, _KEY = "mcore_bridge.config.parser", "tie_word_embeddings"


def _is_tied(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    found, file = wrapped(*args, **kwargs), arguments(wrapped, *args, **kwargs)["config_dict"]
    if not found or file.get("model_type") != "qwen3_vl_moe" or file.get(_KEY) is not False:
        return found
    context.note("the output layer is not tied, as in transformers", log=True)
    return False


def _catch_up(context: Context) -> None:
    for config in live_instances(target("mcore_bridge.config.model_config", "ModelConfig")):
        given = getattr(config, "hf_config", None)
        is_apart = getattr(given, "model_type", "") == "qwen3_vl_moe" and not getattr(
            given, _KEY, 1
        )
        if is_apart and not config.untie_embeddings_and_output_weights:
            context.too_late("the output layer is tied to the embedding", "the config is built")


PATCH = Patch(
    name="head_tied_by_text",
    fault="The output layer is replaced by the embedding, on any layout",
    trigger="A Qwen3-VL-MoE checkpoint that transformers 5 saved",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=(_AFFECTED := Releases("1.6.2", "1.8.0")),
    idempotent=True,
    hooks=(Hook(_MODULE, f"_get_{_KEY}", _is_tied, takes=("config_dict",), releases=_AFFECTED),),
    catch_up=_catch_up,
)
