"""mcore-bridge's faults."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job
from rigs import qsa
from rigs.bridge_mtp import bridge_mtp_job
from rigs.npu_branch import take_npu_branch
from rigs.tiny import tiny_config

from ..catalogue import TP_SIZES
from ..measured import Measured, Patches, against
from ..shrunk import shrunk_job
from ..whole_model import on_layout


def _for_every_tp(model_type: str) -> Any:
    config = tiny_config(model_type)
    heads = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads")
    config.text_config.update(dict.fromkeys(heads, max(TP_SIZES)))
    return config


_QWEN4 = language_model_job(_for_every_tp("qwen4_exp"))
_QWEN4_LORA = language_model_job(_for_every_tp("qwen4_exp"), lora=True)
_QWEN3_5 = language_model_job(_for_every_tp("qwen3_5"))
_ALL_LORA = language_model_job(tiny_config("qwen3"), lora=True)
_TIED_LORA = language_model_job(
    tiny_config("qwen3", tie_word_embeddings=True), lora=True, modules_to_save=["word_embeddings"]
)
_ROW_LORA = language_model_job(tiny_config("qwen3"), lora=["linear_proj", "linear_fc2"])
_COLUMN_LORA = language_model_job(tiny_config("deepseek_v3"), lora=["shared_experts.linear_fc1"])
_QWEN3_MTP = language_model_job(tiny_config("qwen3"), mtp_num_layers=2)
_QWEN3_VL_MTP = language_model_job(tiny_config("qwen3_vl"), mtp_num_layers=2)
_MTP_LOSS_ALONE = bridge_mtp_job(per_token=True)


def ple_tp_average(patches: Patches, tp: int = 2) -> Measured:
    return on_layout(_QWEN4, Layout(tp, sp=True), patches)


def lora_tp_sync(patches: Patches, tp: int = 2) -> Measured:
    return on_layout(_QWEN4_LORA, Layout(tp, sp=True), patches)


def gdn_tp_average(patches: Patches, tp: int = 2) -> Measured:
    return on_layout(_QWEN3_5, Layout(tp, sp=True), patches)


def _on_npu_branch(job: Job, patches: Patches) -> Measured:
    def build(layout: Layout) -> Any:
        take_npu_branch(layout.tp > 1)  # the reference is built the usual way
        return job.build(layout)

    return on_layout(dataclasses.replace(job, build=build), Layout(2, sp=True), patches)


def lora_npu_widths(patches: Patches) -> Measured:
    return _on_npu_branch(_ROW_LORA, patches)


def lora_npu_widths_column(patches: Patches) -> Measured:
    return _on_npu_branch(_COLUMN_LORA, patches)


def lora_npu_fused_norm(patches: Patches) -> Measured:
    return _on_npu_branch(_ALL_LORA, patches)


def tied_embedding_stages(patches: Patches) -> Measured:
    return on_layout(_TIED_LORA, Layout(pp=2), patches)


def qsa_packed_blocks(patches: Patches) -> Measured:
    def grads(attend: qsa.Attend) -> dict[str, Tensor]:
        mcore_gradfix.apply(**patches)
        _, stacked = qsa.output_and_grads(attend, qsa.OFF_THE_GRID)
        return dict(zip(("query", "key", "value"), stacked, strict=True))

    (expected,) = run_ranks(functools.partial(grads, qsa.exactly_the_chosen), 1)
    return against(expected, run_ranks(lambda: grads(qsa.bridge_layer(qsa.OFF_THE_GRID)), 1))


def bailing_cp_attention(patches: Patches) -> Measured:
    with shrunk_job("bailing_hybrid", Layout(cp=2), lora=True) as job:
        return on_layout(job, Layout(cp=2), patches)


def mtp_cp_embedding_grad(patches: Patches) -> Measured:
    return on_layout(_QWEN3_VL_MTP, Layout(cp=2), patches)


def mtp_cp_positions(patches: Patches) -> Measured:
    return on_layout(_QWEN3_MTP, Layout(cp=2), patches)


def mtp_loss_tokens(patches: Patches) -> Measured:
    return on_layout(_MTP_LOSS_ALONE, Layout(cp=2), patches)
