"""Sparse attention on packed sequences, against attention to exactly the chosen keys."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch
from mcore_bridge.model.modules.kernels import qsa_block_sparse_attn, qsa_kernels

import mcore_gradfix
from mcore_gradfix.check.difference import Difference
from mcore_gradfix.cpu import run_ranks
from tests.support import run_python

NAME, BLOCK, WIDTH = "qsa_packed_blocks", 4, 16
OFF_THE_GRID, ON_THE_GRID = [0, 7, 31, 44], [0, 8, 32, 45]


def inputs(bounds):
    """Each query chooses its sequence's first block and its own, as the indexer could."""
    rows = []
    for start, end in itertools.pairwise(bounds):
        for query in range(start, end):
            own = query - (query - start) % BLOCK
            keys = sorted({k for b in (start, own) for k in range(b, b + BLOCK) if k <= query})
            rows.append(keys + [-1] * (2 * BLOCK - len(keys)))
    qkv = torch.randn(3, bounds[-1], 2, WIDTH, generator=torch.Generator().manual_seed(0))
    return qkv, torch.tensor(rows)


def results(attend, bounds):
    qkv, chosen = inputs(bounds)
    output = attend(*qkv.requires_grad_(), chosen).flatten(1)
    output.square().sum().backward()
    return torch.cat([output.detach().flatten(), qkv.grad.flatten()])


def exactly_the_chosen(q, k, v, chosen):
    seen = (chosen[:, :, None] == torch.arange(len(k))).any(1)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, seen).transpose(0, 1)


def through_the_layer(bounds, *applied):
    def work():
        for _ in applied:
            mcore_gradfix.apply(only=NAME, strict=True)
        config = SimpleNamespace(indexer_compress_ratio=BLOCK, context_parallel_size=1)
        layer = qsa_kernels.QSASparseCoreAttention(None, config)
        packing = SimpleNamespace(cu_seqlens_q=torch.tensor(bounds), cu_seqlens_q_padded=None)
        found = results(lambda *tensors: layer(*tensors, packed_seq_params=packing), bounds)
        return found, Difference.between(found, results(exactly_the_chosen, bounds))

    return run_ranks(work, 1)[0]


def test_sequences_off_the_grid_see_other_keys_unless_patched():
    assert through_the_layer(OFF_THE_GRID)[1].error > 0.1
    assert not through_the_layer(OFF_THE_GRID, NAME)[1].is_off


def test_sequences_on_the_grid_compute_what_they_did():
    before, difference = through_the_layer(ON_THE_GRID)
    assert not difference.is_off
    assert through_the_layer(ON_THE_GRID, NAME)[0].equal(before)


def test_a_kernel_that_is_exact_stays_exact(monkeypatch):
    def exact(q, k, v, indices, scale, block_size):
        return exactly_the_chosen(q, k, v, indices)

    monkeypatch.setattr(qsa_kernels, "qsa_sparse_attention_thd", exact)
    assert not through_the_layer(OFF_THE_GRID, NAME)[1].is_off


def test_a_kernel_with_other_arguments_is_refused(monkeypatch):
    monkeypatch.setattr(qsa_kernels, "qsa_sparse_attention_thd", lambda q, cu_seqlens: q)

    def work():
        with pytest.raises(mcore_gradfix.GradfixError, match="does not take q, k, v"):
            mcore_gradfix.apply(only=NAME, strict=True)

    run_ranks(work, 1)


def test_the_real_triton_kernel_has_the_fault_too(tmp_path):
    """In Triton's interpreter, since the fault rests on what the kernel does."""
    file = tmp_path / "tensors.pt"
    torch.save(inputs(OFF_THE_GRID), file)
    code = f"""
import runpy, torch
attend = runpy.run_path({qsa_block_sparse_attn.__file__!r})["qsa_sparse_attention_from_indices"]
qkv, chosen = torch.load({str(file)!r})
output = attend(*qkv.requires_grad_(), chosen, {WIDTH**-0.5}, {BLOCK})
output.square().sum().backward()
torch.save(torch.cat([output.detach().flatten(), qkv.grad.flatten()]), {str(file)!r})
"""
    run_python(code, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert not Difference.between(torch.load(file), through_the_layer(OFF_THE_GRID)[0]).is_off
