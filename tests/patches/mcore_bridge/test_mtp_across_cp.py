"""Two faults of mcore-bridge's MTP layer, each shown with only its own patch left out."""

import functools
import itertools

import pytest
import torch
from mcore_bridge.model.modules import mtp_layer
from mcore_bridge.utils import split_cp_inputs
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams

import mcore_gradfix
from mcore_gradfix.check import Layout
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.rigs.tiny import tiny_config
from tests.support import older_than

from ..runs import endings, patched, spot, unpatched

GRADIENT, POSITIONS = "mtp_cp_embedding_grad", "mtp_cp_positions"
CP2 = Layout(cp=2)


@functools.cache
def job(model_type, packed):
    batches = Batches(128, packed, CP2)
    return language_model_job(tiny_config(model_type), batches=batches, mtp_num_layers=2)


@pytest.mark.full
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_a_multimodal_model_has_both_faults(packed):
    multimodal = job("qwen3_vl", packed)
    lost = patched(multimodal, CP2, skip=GRADIENT).wrong
    assert endings(lost, 2) == {"word_embeddings.weight"}
    assert any("mtp" in name for name in patched(multimodal, CP2, skip=POSITIONS).wrong)
    assert not patched(multimodal, CP2).wrong


@pytest.mark.full
def test_a_text_model_on_packed_batches_has_neither_and_is_unchanged():
    packed = job("qwen3", True)
    both = [GRADIENT, POSITIONS]
    assert patched(packed, CP2, only=both).is_identical_to(unpatched(packed, CP2))


def test_nothing_changes_without_cp():
    multimodal, layout = job("qwen3_vl", True), Layout(tp=2, sp=True)
    after = patched(multimodal, layout, only=[GRADIENT, POSITIONS])
    assert after.is_identical_to(unpatched(multimodal, layout))


def gradient_of_the_shift(weights, bounds, padding):
    """This rank's, and the closed form: each token gets the weight of the one before it."""
    expected = weights.roll(1, -1).index_fill(-1, bounds[:-1].long().unique(), 0)
    own, expected = (
        torch.cat([split_cp_inputs(whole, bounds.unique(), -1), padding], -1)
        for whole in (weights, expected)
    )
    tokens = torch.zeros_like(own, requires_grad=True)
    shifted, _ = mtp_layer.roll_tensor(
        tokens,
        cp_group=parallel_state.get_context_parallel_group(),
        packed_seq_params=PackedSeqParams(cu_seqlens_q=bounds),
    )
    shifted.backward(own)
    return tokens.grad, expected


@pytest.mark.parametrize("cp", [spot(2), 3])
def test_any_packing_gets_the_gradient_of_a_plain_shift(cp):
    shortest = 1 if older_than("megatron-core", "0.17") else 0  # 0.16 crashes on an empty sequence

    def is_right(seed):
        generator = torch.Generator().manual_seed(seed)
        chunks = [*torch.randint(shortest, 4, (seed % 6,), generator=generator).tolist(), 1]
        bounds = torch.tensor([0, *itertools.accumulate(chunks)], dtype=torch.int32) * 2 * cp
        weights = torch.randn(3, 2, int(bounds[-1]), generator=generator)
        padding = torch.randn(3, 2, seed % 4, generator=generator)
        return torch.equal(*gradient_of_the_shift(weights, bounds, padding))

    def work():
        Layout(cp=cp).initialize()
        without = is_right(1)
        mcore_gradfix.apply(only=GRADIENT, strict=True)
        return without, [seed for seed in range(24) if not is_right(seed)]

    assert run_ranks(work, cp) == [(False, [])] * cp


def test_a_shift_that_has_a_backward_pass_is_not_corrected_twice():
    """No release has the fix, so one is made from a gather that autograd sees."""
    whole, weights = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(0))

    def fixed_upstream(tensor, shifts=-1, dims=-1, cp_group=None, packed_seq_params=None):
        parts = tensor_parallel.gather_from_sequence_parallel_region(tensor.T, group=cp_group)
        in_order = torch.cat([parts.chunk(4)[chunk] for chunk in (0, 2, 3, 1)]).T
        shifted = split_cp_inputs(torch.nn.functional.pad(in_order[:, 1:], (0, 1)), None, -1)
        return shifted, shifted.sum()

    def work():
        CP2.initialize()
        mtp_layer.roll_tensor = fixed_upstream
        mcore_gradfix.apply(only=GRADIENT, strict=True)
        own = split_cp_inputs(whole, None, -1).requires_grad_()
        shifted, _ = mtp_layer.roll_tensor(
            own, cp_group=parallel_state.get_context_parallel_group()
        )
        shifted.backward(split_cp_inputs(weights, None, -1))
        expected = torch.nn.functional.pad(weights[:, :-1], (1, 0))
        return own.grad.equal(split_cp_inputs(expected, None, -1))

    assert all(run_ranks(work, 2))
