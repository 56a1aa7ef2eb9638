"""Qwen4-Exp's sparse attention on packed sequences, and attention to exactly the chosen keys."""

import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from mcore_bridge.model.modules.kernels import qsa_kernels
from torch import Tensor

from ..compare.step import Step
from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched, run_step
from .steps import step_of

BLOCK, WIDTH = 4, 16
OFF_THE_GRID, ON_THE_GRID = [0, 7, 31, 44], [0, 8, 32, 45]

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys, values, and the places of the keys that each query chose."""


def inputs(bounds: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each query chooses its sequence's first block and its own, as the indexer could."""
    rows = []
    for start, end in itertools.pairwise(bounds):
        for query in range(start, end):
            own = query - (query - start) % BLOCK
            keys = sorted({k for b in (start, own) for k in range(b, b + BLOCK) if k <= query})
            rows.append(keys + [-1] * (2 * BLOCK - len(keys)))
    qkv = torch.randn(3, bounds[-1], 2, WIDTH, generator=torch.Generator().manual_seed(0))
    return qkv, torch.tensor(rows)


def output_and_grads(attend: Attend, bounds: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The gradients of queries, keys and values are stacked."""
    qkv, chosen = on_device(inputs(bounds))
    q, k, v = qkv.requires_grad_()
    output = attend(q, k, v, chosen).flatten(1)
    return output.detach(), torch.autograd.grad(output.square().sum(), qkv)[0]


def exactly_the_chosen(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    seen = (chosen[:, :, None] == torch.arange(len(k), device=k.device)).any(1)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(0, 1)


def bridge_layer(bounds: Sequence[int]) -> Attend:
    config = SimpleNamespace(indexer_compress_ratio=BLOCK, context_parallel_size=1)
    layer = qsa_kernels.QSASparseCoreAttention(None, config)
    packing = SimpleNamespace(
        cu_seqlens_q=on_device(torch.tensor(bounds)), cu_seqlens_q_padded=None
    )
    return lambda *tensors: layer(*tensors, packed_seq_params=packing)


def run(layout: Layout, patches: Patches) -> Run:
    def step(attend: Attend) -> Step:
        _, grads = output_and_grads(attend, OFF_THE_GRID)
        return step_of(dict(zip(("query", "key", "value"), grads, strict=True)))

    (reference,) = run_patched(lambda: step(exactly_the_chosen), 1, None)
    return run_step(lambda: step(bridge_layer(OFF_THE_GRID)), layout.world_size, reference, patches)
