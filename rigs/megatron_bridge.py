"""Whole models that NVIDIA's Megatron-Bridge builds and adapts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.megatron_bridge import adapting, bridge_job
from mcore_gradfix.harness.trainer import Job

from .tiny import tiny_config

_CLASSES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
_QUIET = {"attention_dropout": 0.0, "hidden_dropout": 0.0, "moe_aux_loss_coeff": 0.0}


def hf_config(model_type: str, **changes: Any) -> Any:
    usual = {"architectures": [_CLASSES[model_type]], "dtype": "float32"}
    if model_type == "deepseek_v3":
        usual |= {"num_nextn_predict_layers": 0}
    return tiny_config(model_type, **{**usual, "intermediate_size": 48, **changes})


def adapted_job(
    model_type: str,
    kind: str = "lora",
    peft: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | None = None,
    layout: Layout = Layout(),  # noqa: B008  (frozen)
    packed: bool = False,
    own_trainer: bool = False,
    **overrides: Any,
) -> Job:
    """`peft` goes to the adapter's class, `model` to the Hugging Face config, and `overrides` to
    Megatron's. The step ends as verl's does, or as that of Megatron-Bridge's `own_trainer`."""
    config = hf_config(model_type, **model or {})
    batches = Batches(config.vocab_size, packed, layout)
    job = bridge_job(config, adapting(kind, peft or {}), batches=batches, **_QUIET | overrides)
    return job if own_trainer else dataclasses.replace(job, finalize=None)
