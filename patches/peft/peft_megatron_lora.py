"""Make PEFT's own LoRA for Megatron's native linears run, and sum its replicated factor.

It reads settings that PEFT no longer gives it, and feeds one factor the `(output, bias)`
pair that the other returns. Behind those crashes, its plain `nn.Linear` factor sees only a
shard of the sequence under SP and is never summed. mcore-bridge replaces all of this.
"""

from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, mentions
from mcore_gradfix.sync import Sync, set_sync

_LAYER = "peft.tuners.lora.tp_layer"


def _create_new_module(
    _: Context, wrapped: Any, lora_config: Any, adapter_name: str, target: Any, **kwargs: Any
) -> Any:
    is_native = hasattr(target, "gather_output") or hasattr(target, "input_is_parallel")
    if is_native and getattr(lora_config, "megatron_config", None):
        kwargs.setdefault("fan_in_fan_out", False)
    return wrapped(lora_config, adapter_name, target, **kwargs)


def _update_layer(
    context: Context, wrapped: Any, layer: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    base = layer.get_base_layer()
    if "megatron_config" not in kwargs:  # a second adapter is not told how the first was built
        kwargs["megatron_config"] = base.config
        kwargs["input_is_parallel"] = getattr(base, "input_is_parallel", True)
        kwargs["gather_output"] = getattr(base, "gather_output", False)
    vars(layer).get("lora_bias", {}).setdefault(adapter_name, False)  # read, but never written
    wrapped(layer, adapter_name, *args, **kwargs)

    plain, parallel = layer.lora_A[adapter_name], layer.lora_B[adapter_name]
    if layer.is_parallel_a:
        plain, parallel = parallel, plain
    if not _unpacks(layer):
        parallel.register_forward_hook(_drop_bias)
    if getattr(base, "is_expert", False):
        context.warn("PEFT builds LoRA on an expert as if it were dense, so its gradient is wrong")
    elif parallel.sequence_parallel:
        for parameter in plain.parameters():
            set_sync(parameter, Sync.SUM)
        context.changed("summed over TP (was partial)", 1)


def _unpacks(layer: Any) -> bool:
    return mentions(type(layer).forward, "tuple")


def _drop_bias(_: Any, __: Any, output: tuple[Any, Any]) -> Any:
    return output[0]


PATCH = Patch(
    name="peft_megatron_lora",
    fault="PEFT's Megatron LoRA crashes, and behind that never sums its replicated factor",
    trigger="LoraConfig(megatron_config=...) on native parallel linears, without mcore-bridge",
    upstream=(),
    package="peft",
    affected=Releases("0.20.0", "0.20.0"),
    hooks=(
        Hook("peft.tuners.lora.model", "LoraModel._create_new_module", _create_new_module),
        Hook(_LAYER, "LoraParallelLinear.update_layer", _update_layer),
    ),
)
