"""Cases on verl's Megatron engine."""

import importlib

from ...harness.layout import Layout
from ..backports import verl as backports
from ..cases import Case, Gradients, Rig, WholeModel
from ..suites import VERL
from .common import CP2, SP2


def _import_the_losses() -> None:
    importlib.import_module("verl.workers.utils.losses")


CASES = (
    Case(
        "verl_packed_padding", "Qwen3-MoE, TP=2+SP",
        WholeModel(VERL, "verl.packed_job", model_type="qwen3_moe"), SP2,
        Gradients("*embedding*", "*.layers.0.*", "*.self_attention.*", "*.router.*", "*.pre_mlp_*"),
        backport=backports.model_is_given_a_mask,
    ),
    Case(
        "verl_cp_token_count", "Qwen3 on 29 tokens, CP=2",
        WholeModel(VERL, "verl.counted_job", model_type="qwen3"), CP2,
        Gradients("*", factor=29 / 28),
        backport=backports.last_rank_counts_the_rest, state_with_the_fix="not_needed",
    ),
    Case(
        "verl_value_loss", "The loss alone, four micro-batches†", Rig(VERL, "verl.critic"),
        Layout(), Gradients("*"), faulty_on="verl-0.9.1+older-verl-0.8.0",
        fixed_on=VERL.base, state_with_the_fix="not_needed", prepare=_import_the_losses,
    ),
)  # fmt: skip
