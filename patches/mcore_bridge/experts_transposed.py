"""Load Qwen3-VL-MoE's experts whichever way round they were saved.

The published checkpoints have each expert's inputs first. transformers 5 saves its outputs first,
and mcore-bridge reshapes those without an error. The patch tells the two apart by their shapes.

To see it, load Qwen3-VL-30B-A3B in transformers 5.19 and call `save_pretrained`. Then run
`megatron sft` for one step on the original and on that copy, and compare the loss.
"""

import functools
from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments, call_with

from ._loading import loaded_before

_TYPE = "qwen3_vl_moe"
_UP, _DOWN = "gate_up_proj", "down_proj"


def _set_mlp_state(context: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    if bridge.model_type != _TYPE or not bridge._get_need_transpose():
        return wrapped(bridge, *args, **kwargs)
    given = arguments(wrapped, bridge, *args, **kwargs)
    saved, prefix = given["hf_state_dict"], given["hf_prefix"]
    if not given["to_mcore"] or not {prefix + _UP, prefix + _DOWN} <= saved.keys():
        return wrapped(bridge, *args, **kwargs)

    name, rows = _telling(bridge.config)
    telling = saved[prefix + name]
    tensor, lazy = telling.load(), type(telling)
    saved = {**saved, prefix + name: lazy(tensor)}  # so that it is read once
    if tensor.shape[1] == rows:
        context.note("transposed the experts, as transformers 5 saved them", log=True)
        for key in (prefix + each + end for each in (_UP, _DOWN) for end in ("", "_scale_inv")):
            if key in saved:
                saved[key] = lazy(loader=functools.partial(_transposed, saved[key]))
    return call_with(wrapped, {"hf_state_dict": saved}, bridge, *args, **kwargs)


def _telling(config: Any) -> tuple[str, int]:
    """A weight that is not square, and its rows as transformers 5 saves it."""
    width, inner = config.hidden_size, config.moe_ffn_hidden_size
    return (_DOWN, width) if inner != width else (_UP, 2 * inner)


def _catch_up(context: Context) -> None:
    for bridge, tensors in loaded_before(_TYPE):
        name, rows = _telling(bridge.config)
        first = next((tensors[key] for key in tensors if key.endswith(f".experts.{name}")), None)
        if first is not None and bridge._get_need_transpose() and first.load().shape[1] == rows:
            context.too_late("the experts were loaded transposed", before="the model is loaded")


def _transposed(lazy: Any) -> Any:
    return lazy.load().mT


PATCH = Patch(
    name="experts_transposed",
    fault="Experts are loaded transposed, on any layout",
    trigger="A Qwen3-VL-MoE checkpoint that transformers 5 saved",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    hooks=(
        Hook(
            "mcore_bridge.bridge.gpt_bridge",
            "GPTBridge._set_mlp_state",
            _set_mlp_state,
            takes=("hf_state_dict", "hf_prefix", "to_mcore"),
        ),
    ),
    catch_up=_catch_up,
)
