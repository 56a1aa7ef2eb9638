"""Let `lora_dropout`, `use_rslora`, `lora_bias` and `init_lora_weights` reach a layer's adapter.

Newer PEFT hands them over inside its config, where mcore-bridge does not look for a layer's first
adapter. ms-swift's default dropout is 0.05, so **most LoRA jobs get dropout that they lacked**.
To go on as before, pass `--lora_dropout 0`, and `--use_rslora false` if you had set it.

To see it, print `scaling` of any LoRA layer in a job with `--use_rslora true`.
"""

from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments, call_with

_DEFAULTS = {
    "lora_dropout": 0.0,
    "use_rslora": False,
    "lora_bias": False,
    "init_lora_weights": True,
}


def _init(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    config, given = kwargs.get("config"), arguments(wrapped, layer, *args, **kwargs)
    asked = {name: getattr(config, name, usual) for name, usual in _DEFAULTS.items()}
    lost = {n: value for n, value in asked.items() if value != _DEFAULTS[n] and n not in given}
    if lost:
        settings = ", ".join(f"{name}={value}" for name, value in lost.items())
        context.note(f"{settings} now takes effect (was ignored)", log=True)
    return call_with(wrapped, lost, layer, *args, **kwargs)


PATCH = Patch(
    name="lora_options",
    fault="lora_dropout, use_rslora, lora_bias and init_lora_weights are ignored, on any layout",
    trigger="LoRA with PEFT 0.19 or later",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    hooks=(
        Hook("mcore_bridge.tuners.lora", "LoraParallelLinear.__init__", _init, takes=(*_DEFAULTS,)),
    ),
)
