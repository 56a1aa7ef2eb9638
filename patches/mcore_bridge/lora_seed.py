"""Draw a new adapter from the job's seed and each factor's name, so every layout gets the same.

Upstream draws each shard from a generator of its rank, and scales it by the shard's width. So a
row-parallel `lora_A` also starts the square root of TP too large. With the patch a seed gives
another adapter than it did without, on one rank too. An adapter that is loaded is not affected.

To see it, run `megatron sft --tuner_type lora` at TP=1 and at TP=2, and compare the first
`grad_norm`.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    faulty,
    live_instances,
    require_as_measured,
    target,
)

from . import _lora

_ROUNDING = 1.01
_MEASURED = {
    "LoraParallelLinear.reset_lora_parameters": "c423451a21-b1a4a5 7da5554cf4-b1a4a5",
    "LoraParallelLinear._get_rng_context": "0e27110a43 60edad7b08",
}


def _examine() -> Examination:
    require_as_measured(_lora.MODULE, _MEASURED)
    return faulty("each shard is drawn from a generator of its rank")


def _inject(context: Context, wrapped: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = wrapped(tuner, *args, **kwargs), arguments(wrapped, tuner, *args, **kwargs)
    model, adapter = given["model"], given["adapter_name"]
    how = getattr(tuner.peft_config[adapter], "init_lora_weights", None)
    if not _lora.layers_of(model, adapter) or str(how).lower() not in ("true", "gaussian"):
        return result
    for weight, drawn in _lora.draws(model, adapter, is_gaussian=how is not True):
        weight.data.copy_(drawn)
    context.note("drew the new adapter alike for every layout", log=True)
    return result


def _catch_up(context: Context) -> None:
    """Another draw is as good as ours, unless it has a shard's scale. It may yet be loaded over."""

    def judge(layer: Any, _: Any) -> None:
        handles.pop(layer).remove()
        if layer.training and context.is_on and any(_is_too_large(layer, a) for a in layer.lora_A):
            what = "a new adapter starts the square root of TP too large in row-parallel layers"
            context.too_late(what, before="the adapter is added")

    layers = live_instances(target(_lora.MODULE, "LoraParallelLinear"))
    rows = (layer for layer in layers if layer.is_parallel_a and layer.tp_size > 1)
    handles = {layer: layer.register_forward_pre_hook(judge) for layer in rows}


def _is_too_large(layer: Any, adapter: str) -> bool:
    first, second = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    largest, of_a_shard = float(first.detach().abs().max()), first.shape[1] ** -0.5
    is_new = first.requires_grad and not second.any()
    return bool(is_new and of_a_shard / layer.tp_size**0.5 < largest / _ROUNDING <= of_a_shard)


PATCH = Patch(
    name="lora_seed",
    fault="A new lora_A depends on the layout, and in row-parallel layers so does its scale",
    trigger="LoRA that starts without a saved adapter",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    examine=_examine,
    acts_on_sound_jobs=True,
    modules=(_lora.MODULE,),
    hooks=(Hook(_lora.PEFT, _lora.INJECT, _inject, takes=("model", "adapter_name")),),
    catch_up=_catch_up,
)
