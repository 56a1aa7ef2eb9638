"""Copies of a tied embedding that are frozen unevenly. PEFT's part is tested with mcore-bridge."""

import pytest

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from tests.guard.gpt import builder
from tests.patches.failures import hangs_in, raises_on_a_rank

PP2 = Layout(pp=2)


def step(frozen, patched):
    build = builder(PP2)

    def freeze(chunks):
        for name, parameter in chunks[0].named_parameters():
            parameter.requires_grad_(not name.endswith(frozen))

    def work():
        if patched:
            mcore_gradfix.apply(strict=True)
        return build(freeze).step().grad_norm

    return run_ranks(work, 2, idle=2)


@pytest.mark.parametrize("frozen", ["word_embeddings.weight", "output_layer.weight"])
def test_one_frozen_copy_is_refused_in_place_of_a_hang(frozen):
    with hangs_in("_allreduce_embedding_grad"):
        step(frozen, patched=False)
    with raises_on_a_rank("ValueError: the tied embedding is trained on rank"):
        step(frozen, patched=True)


@pytest.mark.parametrize(
    "frozen", [(), ("word_embeddings.weight", "output_layer.weight")], ids=["neither", "both"]
)
def test_copies_that_are_alike_compute_what_they_did(frozen):
    assert step(frozen, patched=True) == step(frozen, patched=False)
