"""NVIDIA's Megatron-Bridge builds the model and adapts it, as in verl and NeMo."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron.bridge import AutoBridge
from transformers.models.auto import modeling_auto

from .....harness.batches import Batches
from .....harness.layout import Layout
from .....harness.megatron_bridge import (
    ADAPTERS,
    adapter_class,
    adapting,
    bridge_job,
    default_provider,
)
from .....harness.trainer import Job
from ....errors import CheckError
from ....inputs.fields import Fields
from ..architecture import Architecture, shrunk_architecture
from ..options import ModelOptions

PACKAGES = ("megatron-core", "megatron-bridge", "transformer-engine")
_OF_THE_ADAPTER, _KIND = "lora.", "lora.type"  # as verl spells them
_OURS = ("target_modules", "dropout")
_FUSED = {
    "linear_qkv": ("linear_q", "linear_k", "linear_v"),
    "linear_fc1": ("linear_fc1_up", "linear_fc1_gate"),
}
_ALL_LINEAR = (
    *("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj", "out_proj"),
    *("linear_q_proj", "linear_q_down_proj", "linear_q_up_proj"),
    *("linear_kv_down_proj", "linear_kv_up_proj"),
)
_WORDS = {"all-linear": _ALL_LINEAR, "all-router": ("router",)}


def architecture(
    model: str, file: Fields, layout: Layout, options: ModelOptions, folder: Path
) -> Architecture:
    if options.modules_to_save:
        raise CheckError("modules_to_save is PEFT's, and Megatron-Bridge has nothing like it")
    if isinstance(options.lora, str):
        raise CheckError("Megatron-Bridge takes a list of LoRA targets, not a regular expression")
    if not file.get("architectures"):  # it goes by the model's class
        file = file | {"architectures": _classes_of(file["model_type"])}
    return shrunk_architecture(model, file, layout, options, folder, with_towers=True)


def _classes_of(model_type: str) -> list[str]:
    mappings = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    if found := [each[model_type] for each in mappings if model_type in each]:
        return found[:1]
    raise CheckError("the config has no architectures, by which Megatron-Bridge knows a model")


def megatron_fields(hf_config: Any) -> dict[str, Any]:
    fields = dict(vars(default_provider(hf_config)))
    return fields | {"padded_vocab_size": fields["vocab_size"]}


def settable(hf_config: Any, given: Mapping[str, Any]) -> set[str]:
    if (kind := given.get(_KIND, "lora")) not in [*ADAPTERS]:
        raise CheckError(f"{_KIND} must be one of {', '.join(ADAPTERS)}, not {kind!r}")
    of_adapter = (each.name for each in dataclasses.fields(adapter_class(kind)) if each.init)
    own = (f"{_OF_THE_ADAPTER}{name}" for name in of_adapter if name not in _OURS)
    return {*vars(default_provider(hf_config)), _KIND, *own}


def job(hf_config: Any, options: ModelOptions | None, batches: Batches, **overrides: Any) -> Job:
    prefixed = [name for name in overrides if name.startswith(_OF_THE_ADAPTER)]
    fields = {name.removeprefix(_OF_THE_ADAPTER): overrides.pop(name) for name in prefixed}
    if options is None:  # transformers adds none of what the provider may turn on
        overrides |= {"moe_aux_loss_coeff": 0.0, "mtp_num_layers": None, "hidden_dropout": 0.0}
    if not (options and options.lora):
        if prefixed:
            raise CheckError(f"{prefixed[0]} is a setting of LoRA, which is off: add --lora")
        return bridge_job(hf_config, batches=batches, **overrides)
    kind, asked = fields.pop("type", "lora"), options.lora

    def adapt(chunks: list[Any]) -> list[Any]:
        targets = _targets(chunks, ["all-linear"] if asked is True else asked, kind)
        return adapting(kind, {**fields, "target_modules": targets})(chunks)

    return bridge_job(hf_config, adapt, batches=batches, **overrides)


def _targets(chunks: list[Any], asked: Sequence[str], kind: str) -> list[str]:
    """Megatron-Bridge passes over a target that matches nothing, which would shrink the check."""
    is_canonical = kind == "canonical_lora"
    targets = [name for each in asked for name in _WORDS.get(each, [each])]
    if chunks[0].config.pipeline_model_parallel_size == 1:
        names = [name for name, _ in chunks[0].named_modules()]
        for name in names.copy() if is_canonical else ():
            layer, _, last = name.rpartition(".")
            names += [f"{layer}.{part}" for part in _FUSED.get(last, ())]
        for target in asked:
            if not any(_matches(each, names) for each in _WORDS.get(target, [target])):
                linears = ", ".join(each for each in _ALL_LINEAR if _matches(each, names))
                raise CheckError(f"no module matches the LoRA target {target!r}; try {linears}")
    if is_canonical:
        return [part for target in targets for part in _FUSED.get(target, [target])]
    return targets


def _matches(target: str, names: list[str]) -> bool:
    pattern = ".*".join(map(re.escape, target.split("*")))
    return any(name.rpartition(".")[2] == target or re.fullmatch(pattern, name) for name in names)


def load_weights(chunks: list[Any], folder: Path) -> None:
    AutoBridge.from_hf_pretrained(folder).load_hf_weights(chunks)
