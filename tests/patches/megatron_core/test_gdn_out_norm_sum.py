"""On megatron-core's own layer, whose shards are not slices of the one-rank weights.

The reference is therefore the same shards under SP, which Megatron sums. The test through
mcore-bridge compares with one rank.
"""

import torch

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from rigs.gpt import gated_delta_net_job
from tests.support import older_than

JOB = gated_delta_net_job()


def out_norm_gradients(weights, sp, patched):
    def work():
        if patched:
            mcore_gradfix.apply(strict=True)
        grads = Trainer(JOB, Layout(2, sp), weights).step().grads
        return grads["decoder.layers.0.self_attention.out_norm.weight"]

    return torch.stack(run_ranks(work, 2))


def test_out_norm_is_summed_exactly_once():
    (weights,) = run_ranks(lambda: Trainer(JOB, Layout(), None).weights, 1)
    expected = out_norm_gradients(weights, sp=True, patched=False)
    assert torch.equal(out_norm_gradients(weights, sp=True, patched=True), expected)
    before, after = (out_norm_gradients(weights, False, patched) for patched in (False, True))
    assert (after - expected).norm() <= 1e-4 * expected.norm()
    if older_than("megatron-core", "0.21"):
        assert (before.sum(0) - expected).norm() <= 1e-4 * expected.norm()
    else:
        assert torch.equal(after, before)
