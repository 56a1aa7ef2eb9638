"""Cases on verl's Megatron engine."""

from ..cases import Case, Gradients, WholeModel
from ..suites import VERL
from .common import CP2, SP2

CASES = (
    Case(
        "verl_packed_padding", "Qwen3-MoE, TP=2+SP",
        WholeModel(VERL, "verl.packed_job", model_type="qwen3_moe"), SP2,
        Gradients("*embedding*", "*.layers.0.*", "*.self_attention.*", "*.router.*", "*.pre_mlp_*"),
    ),
    Case(
        "verl_cp_token_count", "Qwen3 on 29 tokens, CP=2",
        WholeModel(VERL, "verl.counted_job", model_type="qwen3"), CP2,
        Gradients("*", factor=29 / 28),
    ),
)  # fmt: skip
