"""The kernels, called by Transformer Engine's own layers, against torch's autograd."""

import pytest
import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as extension
from torch.nn import functional
from transformer_engine.pytorch.optimizers import FusedAdam

pytestmark = pytest.mark.spot  # each release calls the kernels in its own way

WIDTH, OUTPUTS, EPS = 12, 10, 1e-3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_as(layer, reference, x, *args, tolerance=1e-5):
    """`reference(x, **parameters)` is differentiated by autograd, in float64."""
    parameters = {name: p for name, p in layer.named_parameters() if p.numel()}
    for parameter in parameters.values():
        parameter.data.normal_()
    inputs = {"x": x.requires_grad_(), **parameters}
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()}
    y, expected_y = layer(x, *args), reference(**exact)
    grad_y = torch.randn_like(y)
    y.backward(grad_y)
    expected_y.backward(grad_y.double())

    assert y.dtype == x.dtype
    pairs = {"y": (y, expected_y), **{n: (t.grad, exact[n].grad) for n, t in inputs.items()}}
    for name, (found, expected) in pairs.items():
        assert found.shape == expected.shape
        assert (found - expected).norm() <= tolerance * expected.norm(), name


def normalized(kind, x, weight, bias, zero_centered):
    gain = weight + 1 if zero_centered else weight
    if kind == "RMSNorm":
        return functional.rms_norm(x, (WIDTH,), gain, EPS)
    return functional.layer_norm(x, (WIDTH,), gain, bias, EPS)


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_norm(kind, zero_centered):
    def reference(x, weight, bias=None):
        return normalized(kind, x, weight, bias, zero_centered)

    layer = getattr(te, kind)(WIDTH, eps=EPS, zero_centered_gamma=zero_centered)
    assert_same_as(layer, reference, 1 + torch.randn(5, 3, WIDTH))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(7, WIDTH), (5, 3, WIDTH)])
def test_linear(shape, bias):
    def reference(x, weight, bias=None):
        return functional.linear(x, weight, bias)

    assert_same_as(te.Linear(WIDTH, OUTPUTS, bias=bias), reference, torch.randn(shape))


def test_linear_in_bf16_rounds_only_its_results():
    layer = te.Linear(WIDTH, OUTPUTS, params_dtype=torch.bfloat16)
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16)
    half_an_ulp = torch.finfo(torch.bfloat16).eps / 2
    assert_same_as(
        layer, lambda x, weight, bias: functional.linear(x, weight, bias), x, tolerance=half_an_ulp
    )


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_fused_norm_and_linear(kind):
    def reference(x, layer_norm_weight, weight, bias, layer_norm_bias=None):
        hidden = normalized(kind, x, layer_norm_weight, layer_norm_bias, zero_centered=False)
        return functional.linear(hidden, weight, bias)

    layer = te.LayerNormLinear(WIDTH, OUTPUTS, eps=EPS, normalization=kind)
    assert_same_as(layer, reference, 1 + torch.randn(5, 3, WIDTH))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("splits", [[2, 4, 1], [3, 0, 4]], ids=["uneven", "an idle expert"])
def test_grouped_linear(splits, bias):
    def reference(x, **p):
        parts = enumerate(x.split(splits))
        return torch.cat(
            [functional.linear(t, p[f"weight{i}"], p.get(f"bias{i}")) for i, t in parts]
        )

    layer = te.GroupedLinear(len(splits), WIDTH, OUTPUTS, bias=bias)
    assert_same_as(layer, reference, torch.randn(sum(splits), WIDTH), splits)


def test_the_weight_gradient_accumulates_into_main_grad():
    layer = te.Linear(WIDTH, OUTPUTS, bias=False, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.ones(OUTPUTS, WIDTH)
    x, grad_y = torch.randn(7, WIDTH), torch.randn(7, OUTPUTS)
    layer(x).backward(grad_y)
    torch.testing.assert_close(layer.weight.main_grad, 1 + grad_y.T @ x)


@pytest.mark.parametrize("decoupled", [True, False])
def test_adam(decoupled):
    ours = torch.nn.Parameter(torch.randn(9))
    theirs = torch.nn.Parameter(ours.detach().clone())
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    optimizers = [
        FusedAdam([ours], adam_w_mode=decoupled, **options),
        (torch.optim.AdamW if decoupled else torch.optim.Adam)([theirs], **options),
    ]
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(9)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_l2norm():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[12.0]])]
    total, each = extension.multi_tensor_l2norm(0, torch.zeros(1), [tensors], True)
    assert (total.tolist(), each.tolist()) == ([13.0], [5.0, 12.0])


@pytest.mark.parametrize(("value", "overflows"), [(2.0, False), (float("inf"), True)])
def test_scale(value, overflows):
    target, overflow = torch.zeros(1), torch.zeros(1)
    extension.multi_tensor_scale(0, overflow, [[torch.tensor([value])], [target]], 0.25)
    assert (target.item(), bool(overflow)) == (value / 4, overflows)


def test_a_kernel_that_is_not_supplied_raises_with_its_name():
    with pytest.raises(NotImplementedError, match=r"no kernel transformer_engine_torch\.swiglu"):
        extension.swiglu(torch.ones(2), None)


def test_a_feature_that_a_kernel_lacks_is_refused():
    with pytest.raises(NotImplementedError, match="rmsnorm_fwd does not support quantization"):
        extension.rmsnorm_fwd(torch.ones(1, 2), torch.ones(2), EPS, None, object(), None, 0, False)
