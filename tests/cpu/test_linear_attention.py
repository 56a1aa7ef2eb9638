"""The linear-attention kernels against a loop over the tokens of each sequence, in float64."""

import pytest
import torch
from torch.nn import functional

from mcore_gradfix.cpu.kernels import linear_attention as kernels

HEADS, WIDTH = 3, 4
BATCHES = {"rows": (2, None), "packed": (1, torch.tensor([0, 1, 7, 9, 20], dtype=torch.int32))}
TOKENS = 20


@pytest.fixture(params=BATCHES)
def batch(request):
    torch.manual_seed(0)
    return BATCHES[request.param]


def per_sequence(reference, cu_seqlens, *inputs):
    lengths = [TOKENS] if cu_seqlens is None else cu_seqlens.diff().tolist()
    parts = zip(*(x.split(lengths, 1) for x in inputs), strict=True)
    return torch.cat([reference(*part) for part in parts], 1)


def assert_same(kernel, reference, *inputs):
    exact = [x.double().requires_grad_() for x in inputs]
    y, expected_y = kernel(*(x.requires_grad_() for x in inputs))[0], reference(*exact)
    grad_y = torch.randn_like(y)
    found = [y, *torch.autograd.grad(y, inputs, grad_y)]
    expected = [expected_y, *torch.autograd.grad(expected_y, exact, grad_y.double())]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def recurrence(q, k, v, g, beta=None):
    state, outputs = 0 * k[:, 0, :, :, None] * v[:, 0, :, None], []
    for t in range(q.shape[1]):
        state, written = state * g[:, t, :, None, None].exp(), v[:, t]
        if beta is not None:
            written = beta[:, t, :, None] * (written - (k[:, t, :, :, None] * state).sum(2))
        state = state + k[:, t, :, :, None] * written[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2) / WIDTH**0.5)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("forgetting", [0.1, 30.0])
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_simple_gla"])
def test_recurrence(name, forgetting, batch):
    rows, cu_seqlens = batch
    shape = (rows, TOKENS, HEADS)
    q, k = functional.normalize(torch.randn(2, *shape, WIDTH), dim=-1)
    inputs = [q, k, torch.randn(*shape, 2 * WIDTH), -forgetting * torch.rand(shape)]
    inputs += [torch.rand(shape)] if "delta" in name else []
    assert_same(
        lambda *x: getattr(kernels, name)(*x, cu_seqlens=cu_seqlens),
        lambda *x: per_sequence(recurrence, cu_seqlens, *x),
        *inputs,
    )


def test_convolution(batch):
    rows, cu_seqlens = batch

    def reference(x, weight, bias):
        def convolve(x):
            y = functional.conv1d(functional.pad(x.mT, (3, 0)), weight[:, None], bias, groups=6)
            return functional.silu(y.mT)

        return per_sequence(convolve, cu_seqlens, x)

    assert_same(
        lambda *x: kernels.causal_conv1d(*x, activation="silu", cu_seqlens=cu_seqlens),
        reference,
        *(torch.randn(rows, TOKENS, 6), torch.randn(6, 4), torch.randn(6)),
    )


def test_a_carried_state_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="causal_conv1d does not support initial_state"):
        kernels.causal_conv1d(torch.ones(1, 4, 2), torch.ones(2, 2), initial_state=torch.ones(1))


def test_offsets_that_miss_tokens_are_refused():
    with pytest.raises(ValueError, match="must cover one row"):
        kernels.causal_conv1d(torch.ones(1, 4, 2), torch.ones(2, 2), cu_seqlens=torch.arange(2))
