"""Whole models by name, at the toy sizes of `rigs.tiny`. Reading this imports no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .tiny import has_experts, tiny_config

if TYPE_CHECKING:
    from ..harness.trainer import Job


@dataclass(frozen=True)
class Model:
    model_type: str
    hf_changes: Mapping[str, Any] = field(default_factory=dict, hash=False)
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Fields of the Megatron config."""

    @property
    def has_experts(self) -> bool:
        """Megatron refuses to train such a model at TP > 1 without SP."""
        return has_experts(self.model_type)

    def hf_config(self) -> Any:
        return tiny_config(self.model_type, **self.hf_changes)

    def job(self, lora: bool = False, *, hf_config: Any = None, **overrides: Any) -> "Job":
        """`overrides` go to `language_model_job`. An `hf_config` is this model's, resized."""
        from ..harness.language_model import language_model_job

        return language_model_job(
            hf_config or self.hf_config(), lora, **{**self.config, **overrides}
        )


_AUXILIARY = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}
_LIGHT = {"moe_aux_loss_coeff": 0.01, "moe_z_loss_coeff": 0.001}

# Each of these is tested on every layout.
MODELS: dict[str, Model] = {
    "dense": Model("qwen3"),
    "tied": Model("qwen3", hf_changes={"tie_word_embeddings": True}),
    "MTP": Model("qwen3", config={"mtp_num_layers": 1}),
    "gated delta net": Model("qwen3_5"),
    "MoE": Model("qwen3_moe", config=_AUXILIARY),
    "shared expert": Model("qwen3_next", config=_AUXILIARY),
    "MLA": Model("deepseek_v3", config=_AUXILIARY),
    "PLE": Model("qwen4_exp", config=_AUXILIARY),
}
# With those that only the benchmarks run. A plain one has no auxiliary loss.
ALL_MODELS: dict[str, Model] = MODELS | {
    "plain MoE": Model("qwen3_moe"),
    "plain MLA": Model("deepseek_v3"),
    "plain PLE": Model("qwen4_exp"),
    "MoE, no z-loss": Model("qwen3_moe", config={"moe_aux_loss_coeff": 0.1}),
    "MoE, light losses": Model("qwen3_moe", config=_LIGHT),
    "MoE, seq_aux_loss": Model(
        "qwen3_moe", config={**_LIGHT, "moe_router_load_balancing_type": "seq_aux_loss"}
    ),
    "dense, no per-token loss": Model("qwen3", config={"calculate_per_token_loss": False}),
    "multimodal MTP": Model("qwen3_vl", config={"mtp_num_layers": 1}),
    "sinks": Model("qwen3", config={"softmax_type": "learnable", "cp_comm_type": "a2a"}),
}
