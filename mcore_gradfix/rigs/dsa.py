"""Megatron's real sparse attention alone, with the indexer's loss as the only one."""

import functools
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.extensions.transformer_engine import TELinear, TENorm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, MLATransformerConfig, ModuleSpec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa
from torch import Tensor

from ..compare.step import Step
from ..harness.accelerator import on_device
from ..harness.jobs import run_on_layout
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched
from ..harness.trainer import Job
from ..harness.weights import load_shards, random_weights
from .steps import step_of

LENGTH, BATCH, HEADS, WIDTH = 8, 4, 2, 16
QKV = torch.randn(3, LENGTH, BATCH, HEADS, 8, generator=torch.Generator().manual_seed(0))
HIDDEN = torch.randn(2, LENGTH, BATCH, WIDTH, generator=torch.Generator().manual_seed(1))


class AttentionAlone(MegatronModule):  # type: ignore[misc]
    model_type = ModelType.encoder_or_decoder

    def __init__(self, per_token: bool, layout: Layout) -> None:
        super().__init__(
            MLATransformerConfig(
                num_layers=1,
                hidden_size=WIDTH,
                num_attention_heads=HEADS,
                q_lora_rank=WIDTH,
                qk_pos_emb_head_dim=4,
                rope_type="rope",
                add_bias_linear=False,
                experimental_attention_variant="dsa",
                dsa_indexer_n_heads=4,
                dsa_indexer_head_dim=8,
                dsa_indexer_topk=LENGTH,
                dsa_indexer_loss_coeff=0.5,
                calculate_per_token_loss=per_token,
                **layout.config,
            )
        )
        linears = dict.fromkeys(("linear_wq_b", "linear_wk", "linear_weights_proj"), TELinear)
        indexer = ModuleSpec(
            dsa.DSAIndexer, submodules=dsa.DSAIndexerSubmodules(k_norm=TENorm, **linears)
        )
        self.attention = dsa.DSAttention(
            self.config,
            dsa.DSAttentionSubmodules(indexer),
            1,
            AttnMaskType.causal,
            "self",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )

    def set_input_tensor(self, tensor: Tensor) -> None:
        pass

    def forward(self, samples: slice) -> Any:
        """Zero for each token, so that the indexer's loss is the only one."""
        tp = parallel_state.get_tensor_model_parallel_group()
        q, k, v = on_device(QKV)[:, :, samples].chunk(tp.size(), 3)[tp.rank()].contiguous()
        x, qr = on_device(HIDDEN)[:, :, samples].chunk(tp.size(), 1)[tp.rank()].contiguous()
        output = self.attention(q, k, v, None, x, qr, attn_mask_type=AttnMaskType.causal)
        return 0 * output.sum(-1).flatten()


@functools.cache
def in_one_call() -> Step:
    """The whole batch on one rank, without Megatron's schedule."""

    def step() -> Step:
        Layout().initialize()
        model = on_device(AttentionAlone(False, Layout()))
        load_shards(model, weights := random_weights(model))
        model(slice(None)).sum().backward()
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        assert all(grad.any() for grad in grads.values())
        return replace(step_of(grads), weights=weights)

    return run_patched(step, 1, None)[0]


def dsa_job(per_token: bool) -> Job:
    """Two micro-batches."""
    build = functools.partial(AttentionAlone, per_token)
    return Job(build, lambda model, number: model(slice(2 * number, 2 * number + 2)))


def run(layout: Layout, patches: Patches, per_token: bool = False) -> Run:
    return run_on_layout(dsa_job(per_token), layout, patches, in_one_call())
