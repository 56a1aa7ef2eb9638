"""Make PEFT's own LoRA for Megatron's native linears run, and sum its replicated factor.

It reads settings that PEFT no longer gives it, and feeds one factor the `(output, bias)`
pair that the other returns. Behind those crashes, its plain `nn.Linear` factor sees only a
shard of the sequence under SP and is never summed. mcore-bridge replaces all of this.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.sync import Sync, set_sync, sync_of
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    arguments,
    faulty,
    target,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

_LAYER, _CLASS = "peft.tuners.lora.tp_layer", "LoraParallelLinear"


def _create_new_module(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, *args, **kwargs)
    is_native = any(
        hasattr(given["target"], name) for name in ("gather_output", "input_is_parallel")
    )
    if is_native and getattr(given["lora_config"], "megatron_config", None):
        kwargs.setdefault("fan_in_fan_out", False)
    return wrapped(*args, **kwargs)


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
    if not _takes_a_pair_from_a_factor():
        parallel.register_forward_hook(_drop_bias)
    if getattr(base, "is_expert", False):
        sizes = ("tensor_model", "expert_model", "expert_tensor")
        if any((getattr(base.config, f"{axis}_parallel_size") or 1) > 1 for axis in sizes):
            context.stop(
                "PEFT builds LoRA on an expert as if it were dense, so under TP or EP its gradient "
                "is wrong. Leave the experts out of target_modules"
            )
    elif parallel.sequence_parallel:
        for parameter in plain.parameters():
            if sync_of(parameter, sequence_parallel=True) is not Sync.SUM:
                set_sync(parameter, Sync.SUM)
                context.changed("summed over TP (was partial)", 1)


@trial_of(_LAYER, f"{_CLASS}.forward")
def _takes_a_pair_from_a_factor(forward: Any) -> bool:
    import torch

    def runs(is_parallel_a: bool, parallel_factor: Any) -> bool:
        plain = torch.nn.Identity()
        plain.weight = parallel_factor.weight = torch.ones(1)
        a, b = (parallel_factor, plain) if is_parallel_a else (plain, parallel_factor)
        for each in (base := lambda x: (x, None), parallel_factor):
            vars(each).update(sequence_parallel=True, config=Blank(sequence_parallel=True))
        layer = trial.instance(
            target(_LAYER, _CLASS),
            base_layer=base,
            get_base_layer=lambda: base,
            sequence_parallel=True,  # so that any way to reduce under it would end the trial
            is_parallel_a=is_parallel_a,
            active_adapters=["a"],
            lora_A={"a": a},
            lora_B={"a": b},
            lora_dropout={"a": plain},
            scaling={"a": 2.0},
            use_dora={"a": False},
            _check_forward_args=Inert(),
            _cast_input_dtype=lambda x, _: x,
        )
        try:
            return bool(trial.copy(forward)(layer, torch.ones(2))[0].tolist() == [3, 3])
        except (TypeError, ValueError):
            return False

    with Trial(f"{_CLASS}.forward") as trial:
        if all(runs(is_row, lambda x: (x, None)) for is_row in (False, True)):
            return True
        if all(runs(is_row, lambda x: x) for is_row in (False, True)):
            return False
    raise Unsupported(f"{_CLASS}.forward is not known to add one factor's output of the other's")


def _examine() -> Examination:
    """The crashes are mended only where they would come, and the tag only where it is missing."""
    _takes_a_pair_from_a_factor()
    return faulty("its forward pass neither gathers the sequence nor sums a factor's gradient")


def _drop_bias(_: Any, __: Any, output: tuple[Any, Any]) -> Any:
    return output[0]


PATCH = Patch(
    name="peft_megatron_lora",
    fault="PEFT's Megatron LoRA crashes, and behind that never sums its replicated factor",
    trigger="LoraConfig(megatron_config=...) on native parallel linears, without mcore-bridge",
    harm=Harm.CRASH,
    upstream=("https://github.com/huggingface/peft/issues/2621",),
    package="peft",
    affected=Releases("0.18.1", "0.22.0"),
    examine=_examine,
    hooks=(
        Hook(
            "peft.tuners.lora.model",
            "LoraModel._create_new_module",
            _create_new_module,
            takes=("lora_config", "target"),
        ),
        Hook(_LAYER, f"{_CLASS}.update_layer", _update_layer, takes=("adapter_name",)),
    ),
)
