"""Let `lora_dropout`, `use_rslora`, `lora_bias` and `init_lora_weights` reach a layer's adapter.

Newer PEFT hands them over inside its config, where mcore-bridge does not look for a layer's first
adapter. ms-swift's default dropout is 0.05, so **most LoRA jobs get dropout that they lacked**.
To go on as before, pass `--lora_dropout 0`.

An adapter that Megatron trained while `use_rslora` was ignored keeps the scale that it was trained
with, and is saved again with `use_rslora: false`. To decide that yourself, put
`{"trained_with_rslora": true}` or `false` in a file `mcore_gradfix.json` beside its weights.

To see it, print `scaling` of any LoRA layer in a job with `--use_rslora true`.
"""

import weakref
from pathlib import Path
from typing import Any

from mcore_gradfix.frameworks.megatron import checkpoints
from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    call_with,
    live_instances,
    target,
)
from mcore_gradfix.patching.context import own_rank

from . import _loading, _lora, _saved_scale

_DEFAULTS = {
    "lora_dropout": 0.0,
    "use_rslora": False,
    "lora_bias": False,
    "init_lora_weights": True,
}
_LOADED, _SAVED = (("mg_models", name, "peft_format") for name in ("hf_model_dir", "output_dir"))
_RESCALED = "mcore_gradfix_rescaled"  # on a layer: the adapter that has rsLoRA through us
_asking: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
"""The models with such an adapter, each with its name and its config."""


def _init(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    config, given = kwargs.get("config"), arguments(wrapped, layer, *args, **kwargs)
    asked = {name: getattr(config, name, usual) for name, usual in _DEFAULTS.items()}
    lost = {n: value for n, value in asked.items() if value != _DEFAULTS[n] and n not in given}
    if lost:
        settings = ", ".join(f"{name}={value}" for name, value in lost.items())
        context.note(f"{settings} now takes effect (was ignored)", log=True)
    call_with(wrapped, lost, layer, *args, **kwargs)
    if "use_rslora" in lost:
        setattr(layer, _RESCALED, given["adapter_name"])


def _inject(_: Context, wrapped: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = wrapped(tuner, *args, **kwargs), arguments(wrapped, tuner, *args, **kwargs)
    model, adapter = given["model"], given["adapter_name"]
    if any(vars(layer).get(_RESCALED) == adapter for layer in _lora.layers_of(model, adapter)):
        _asking[model] = adapter, tuner.peft_config[adapter]
    return result


def _set_scale(context: Context, model: Any, has_rslora: bool) -> None:
    adapter, config = _asking[model]
    config.use_rslora = has_rslora  # which is what an export saves
    for layer in _lora.layers_of(model, adapter):
        layer.scaling[adapter] = layer.lora_alpha[adapter] / layer.r[adapter] ** (
            1 - has_rslora / 2
        )
    if not has_rslora:
        context.note(
            "this adapter was trained with use_rslora ignored, so it keeps the scale alpha / r",
            log=True,
        )


def _asking_among(chunks: Any) -> list[Any]:
    return [each for chunk in chunks for each in chunk.modules() if each in _asking]


def _load_weights(context: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = wrapped(bridge, *args, **kwargs), arguments(wrapped, bridge, *args, **kwargs)
    for model in _asking_among(given["mg_models"]) if given.get("peft_format") else ():
        if (adapter := _asking[model][0]) == given.get("adapter_name", "default"):
            folder = Path(given["hf_model_dir"])
            _set_scale(context, model, _saved_scale.was_trained_with_rslora(folder, model, adapter))
    return result


def _save_weights(_: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = wrapped(bridge, *args, **kwargs), arguments(wrapped, bridge, *args, **kwargs)
    models = _asking_among(given["mg_models"]) if given.get("peft_format") else []
    if models and Path(given["output_dir"]).is_dir() and own_rank() == 0:
        _saved_scale.write(given["output_dir"], _asking[models[0]][1].use_rslora)
    return result


def _asking_in(addresses: set[int]) -> list[Any]:
    """Those whose adapter is in a distributed checkpoint."""

    def is_there(model: Any, adapter: str) -> bool:
        factors = (layer.lora_A[adapter] for layer in _lora.layers_of(model, adapter))
        return any(p.data_ptr() in addresses for each in factors for p in each.parameters())

    return [model for model, (adapter, _) in _asking.items() if is_there(model, adapter)]


def _to_save(request: Any) -> bool | None:
    models = _asking_in(checkpoints.addresses_in(request)) if _asking else []
    return bool(_asking[models[0]][1].use_rslora) if models else None


def _on_load(context: Context, asked: set[int], folder: Any, saved: bool | None) -> None:
    def once_it_has_the_weights(model: Any, _: Any) -> None:
        handles.pop(model).remove()
        of_the_run = Path(folder).parent, model, _asking[model][0]
        has_rslora = _saved_scale.was_trained_with_rslora(*of_the_run) if saved is None else saved
        _set_scale(context, model, has_rslora)

    models = _asking_in(asked)
    handles = {m: m.register_load_state_dict_post_hook(once_it_has_the_weights) for m in models}


def _catch_up(context: Context) -> None:
    """Dropout can still be added. The other settings shape the weights, or what they mean."""
    from torch import nn

    for tuner in live_instances(target(_lora.PEFT, "BaseTuner")):
        for adapter, config in tuner.peft_config.items():
            for layer in _lora.layers_of(tuner.model, adapter):
                if config.lora_dropout and isinstance(layer.lora_dropout[adapter], nn.Identity):
                    layer.lora_dropout[adapter] = nn.Dropout(config.lora_dropout).train(
                        layer.training
                    )
                    context.note(f"lora_dropout={config.lora_dropout} now takes effect", log=True)
                plain = layer.lora_alpha[adapter] / layer.r[adapter]
                lacks = {
                    "use_rslora": layer.r[adapter] > 1 and layer.scaling[adapter] == plain,
                    "lora_bias": not layer.lora_bias[adapter],
                }
                for name in (name for name in lacks if lacks[name] and getattr(config, name)):
                    context.too_late(f"{name} was ignored", before="the adapter is added")


PATCH = Patch(
    name="lora_options",
    fault="lora_dropout, use_rslora, lora_bias and init_lora_weights are ignored, on any layout",
    trigger="LoRA with PEFT 0.19 or later",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    idempotent=True,
    hooks=(
        Hook(_lora.MODULE, "LoraParallelLinear.__init__", _init, takes=(*_DEFAULTS,)),
        Hook(_lora.PEFT, _lora.INJECT, _inject, takes=("model", "adapter_name")),
        Hook(_loading.MODULE, "GPTBridge.load_weights", _load_weights, takes=_LOADED),
        Hook(_loading.MODULE, "GPTBridge.save_weights", _save_weights, takes=_SAVED),
        *checkpoints.keeping(_to_save, _on_load),
    ),
    catch_up=_catch_up,
)
