"""Tiny models on the ranks of one context-parallel group, with no help from `check`'s step."""

import itertools

import torch
import torch.distributed as dist
from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig

from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.tiny import tiny_config

# If the longest were as long as a rank's share, mcore-bridge would misread "gpt"'s rotary table.
LENGTHS, VOCABULARY = (8, 24, 12), 128


def on_ranks(ranks, work):
    """What `work` returns on the first rank."""

    def in_one_group():
        Layout(cp=ranks).initialize()
        return work()

    return run_ranks(in_one_group, ranks)[0]


def build(name, **options):
    """megatron-core's own "gpt", or an architecture of mcore-bridge, with the same weights."""
    options = {"params_dtype": torch.float32, **options}
    options["context_parallel_size"] = dist.get_world_size()
    if name == "gpt":
        sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
        config = TransformerConfig(
            **sizes, num_query_groups=2, hidden_dropout=0, attention_dropout=0, **options
        )
        spec = get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts)
        model = GPTModel(config, spec, VOCABULARY, 64, position_embedding_type="rope")
    else:
        fields = {**hf_to_mcore_config(tiny_config(name)), "language_model_only": True, **options}
        (model,) = get_mcore_model(ModelConfig(**fields))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        draw = 0.2 * torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_((draw + (parameter.dim() == 1)).bfloat16())
    return model


def own_share(sequences):
    """Of each sequence's 2 * CP chunks, a rank has the one at its number from either end."""
    rank, size = dist.get_rank(), dist.get_world_size()
    chunks = [sequence.chunk(2 * size) for sequence in sequences]
    return torch.cat([part for each in chunks for part in (each[rank], each[-1 - rank])])[None]


def summed_loss(model, packed):
    """Of the same sequences, in one packed batch or one at a time."""
    generator = torch.Generator().manual_seed(1)
    texts = [torch.randint(2, VOCABULARY, (n + 1,), generator=generator) for n in LENGTHS]
    total = 0
    for batch in [texts] if packed else [[text] for text in texts]:
        tokens, labels = own_share(t[:-1] for t in batch), own_share(t[1:] for t in batch)
        positions = own_share(torch.arange(len(t) - 1) for t in batch)
        options = {"packed_seq_params": packing()} if packed else {}
        total += model(tokens, positions, attention_mask=None, labels=labels, **options).sum()
    return total


def packing():
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets,
        max_seqlen_q=max(LENGTHS),
        max_seqlen_kv=max(LENGTHS),
    )


def loss_and_gradients(name, packed=False, **options):
    model = build(name, **options)
    loss = summed_loss(model, packed)
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    results = {"loss": loss.detach(), **grads}
    for tensor in results.values():
        dist.all_reduce(tensor)
    return results


def largest_error(found, expected):
    assert found.keys() == expected.keys() and len(expected) > 10
    errors = [(found[name] - x).norm() / x.norm() for name, x in expected.items() if x.any()]
    return torch.stack(errors).max().item()
