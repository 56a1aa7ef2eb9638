"""Megatron's real sparse attention under its schedule, against one call on the whole batch."""

import functools

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.extensions.transformer_engine import TELinear, TENorm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, MLATransformerConfig, ModuleSpec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa

import mcore_gradfix
from mcore_gradfix.check.difference import Difference
from mcore_gradfix.check.layout import Layout
from mcore_gradfix.check.shards import load_shards, random_weights
from mcore_gradfix.check.step import Job, Trainer
from mcore_gradfix.cpu import run_ranks
from tests.support import older_than

LENGTH, BATCH, HEADS, WIDTH = 8, 4, 2, 16
QKV = torch.randn(3, LENGTH, BATCH, HEADS, 8, generator=torch.Generator().manual_seed(0))
HIDDEN = torch.randn(2, LENGTH, BATCH, WIDTH, generator=torch.Generator().manual_seed(1))


class AttentionAlone(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, per_token, layout):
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

    def set_input_tensor(self, tensor):
        pass

    def forward(self, samples):
        """Zero for each token, so that the indexer's loss is the only one."""
        tp = parallel_state.get_tensor_model_parallel_group()
        q, k, v = QKV[:, :, samples].chunk(tp.size(), 3)[tp.rank()].contiguous()
        x, qr = HIDDEN[:, :, samples].chunk(tp.size(), 1)[tp.rank()].contiguous()
        output = self.attention(q, k, v, None, x, qr, attn_mask_type=AttnMaskType.causal)
        return 0 * output.sum(-1).flatten()


@pytest.fixture(autouse=True)
def no_hadamard_kernel(monkeypatch):
    """It is a rotation of both queries and keys, which leaves their products as they are."""
    monkeypatch.setattr(dsa, "rotate_activation", lambda x: x)


def in_one_call():
    Layout().initialize()
    model = AttentionAlone(False, Layout())
    load_shards(model, weights := random_weights(model))
    model(slice(None)).sum().backward()
    return weights, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("layout", "per_token", "factor"),
    [
        (Layout(), False, 2),
        (Layout(2, sp=True), False, 4),
        (Layout(dp=2), True, 2 / (LENGTH * BATCH)),
    ],
    ids=["two micro-batches", "and SP", "per-token loss"],
)
def test_the_indexers_gradient(layout, per_token, factor):
    ((weights, expected),) = run_ranks(in_one_call, 1)
    build = functools.partial(AttentionAlone, per_token)
    job = Job(build, lambda model, number: model(slice(2 * number, 2 * number + 2)))

    def work(patched):
        if patched:
            mcore_gradfix.apply(strict=True)
        return Trainer(job, layout, weights).step().grads

    for patched in (False, True):
        scale = factor if older_than("megatron-core", "0.19") and not patched else 1
        for grads in run_ranks(functools.partial(work, patched), layout.world_size):
            for name, grad in expected.items():
                assert grad.any()
                assert not Difference.between(grads[name], scale * grad).is_off, (patched, name)
