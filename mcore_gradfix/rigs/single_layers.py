"""One function or layer of megatron-core, against plain autograd."""

import itertools
from collections.abc import Callable

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from torch.nn import functional

from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from .steps import compared, drawn, own_shard

TOKENS, VOCABULARY = 6, 8


def label_smoothing(layout: Layout, patches: Patches) -> Run:
    logits, labels, share = drawn(TOKENS, VOCABULARY), torch.arange(TOKENS), 0.1

    def gradient(loss: Callable[[Tensor], Tensor], of: Tensor) -> dict[str, Tensor]:
        losses = loss(leaf := of.clone().requires_grad_())
        return {"logits": torch.autograd.grad(losses.square().sum(), leaf)[0]}

    def in_megatron(shard: Tensor) -> Tensor:
        cross_entropy = tensor_parallel.vocab_parallel_cross_entropy
        losses: Tensor = cross_entropy(shard.clone(), on_device(labels), share)
        return losses

    def in_torch(whole: Tensor) -> Tensor:  # it gives the label a part too
        return functional.cross_entropy(
            whole, labels, reduction="none", label_smoothing=share * VOCABULARY / (VOCABULARY - 1)
        )

    return compared(
        lambda: gradient(in_megatron, own_shard(logits)),
        lambda: gradient(in_torch, logits),
        layout,
        patches,
    )


def transposed_copy(layout: Layout, patches: Patches) -> Run:
    weights = drawn(layout.tp, VOCABULARY, TOKENS)

    def on_rank() -> dict[str, Tensor]:
        inputs = on_device(torch.ones(TOKENS, VOCABULARY)).requires_grad_()
        copied = tensor_parallel.copy_to_tensor_model_parallel_region(inputs).transpose(0, 1)
        own = on_device(weights[parallel_state.get_tensor_model_parallel_rank()].clone())
        return {"input": torch.autograd.grad(copied, inputs, own)[0].contiguous()}

    return compared(on_rank, lambda: {"input": weights.sum(0).T.contiguous()}, layout, patches)


def packed_mamba(layout: Layout, patches: Patches) -> Run:
    """Packed as ms-swift does it, against one sample at a time."""
    from megatron.core.extensions import transformer_engine as te
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules

    from ..harness.weights import load_shards, random_weights
    from .gpt import gpt_config

    bounds = [0, 5, 7, 16]

    def gradients(is_packed: bool) -> dict[str, Tensor]:
        config = gpt_config(layout, mamba_state_dim=4, mamba_head_dim=8, mamba_num_groups=2)
        linears = MambaMixerSubmodules(te.TEColumnParallelLinear, te.TERowParallelLinear)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        mixer = MambaMixer(config, linears, 32, layer_number=1, pg_collection=groups)
        load_shards(on_device(mixer), random_weights(mixer))
        hidden, starts = on_device((drawn(16, 1, 32), torch.tensor(bounds, dtype=torch.int32)))
        packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts)
        packing.total_tokens = bounds[-1]
        if is_packed:
            output = mixer(hidden, packed_seq_params=packing)[0]
        else:
            output = torch.cat([mixer(hidden[a:b])[0] for a, b in itertools.pairwise(bounds)])
        output.square().sum().backward()
        return {name: parameter.grad for name, parameter in mixer.named_parameters()}

    return compared(lambda: gradients(True), lambda: gradients(False), layout, patches)
