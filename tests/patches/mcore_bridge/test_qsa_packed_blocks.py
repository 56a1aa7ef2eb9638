"""Sparse attention on packed sequences, against attention to exactly the chosen keys."""

import os

import pytest
import torch
from mcore_bridge.model.modules.kernels import qsa_block_sparse_attn, qsa_kernels

import mcore_gradfix
from mcore_gradfix.compare.difference import Difference
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.qsa import (
    BLOCK,
    OFF_THE_GRID,
    ON_THE_GRID,
    WIDTH,
    bridge_layer,
    exactly_the_chosen,
    inputs,
    output_and_grads,
)
from tests.support import run_python

NAME = "qsa_packed_blocks"


def results(attend, bounds):
    return torch.cat([found.flatten() for found in output_and_grads(attend, bounds)])


def through_the_layer(bounds, *applied):
    def work():
        for _ in applied:
            mcore_gradfix.apply(only=NAME, strict=True)
        found = results(bridge_layer(bounds), bounds)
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

    monkeypatch.setattr(qsa_kernels, "qsa_sparse_attention_from_indices", exact)
    assert not through_the_layer(OFF_THE_GRID, NAME)[1].is_off


def test_a_kernel_with_other_arguments_is_refused(monkeypatch):
    monkeypatch.setattr(qsa_kernels, "qsa_sparse_attention_thd", lambda q, layout: q)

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
