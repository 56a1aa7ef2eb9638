"""Real linear layers on mcore-bridge's NPU branch, against plain unsharded matrices.

With `--device cuda` or `--device npu` the ranks are spawned, so their work is a module-level
function that imports the frameworks itself.
"""

import functools
from dataclasses import dataclass, replace

import pytest
import torch

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.npu_branch import take_npu_branch
from tests.patches.failures import raises_on_a_rank

TOKENS, RANK, SCALE = 8, 8, 2.0
FACTOR = {"row": "lora_A", "column": "lora_B"}


@dataclass(frozen=True)
class Case:
    kind: str
    tp: int
    sp: bool = False
    width: int = 2048
    """The global size of the sharded dimension."""
    npu_branch: bool = True
    base: str = "te"
    """Or "global" for MindSpeed's global `input_size` and `output_size`, or "native"."""
    patched: bool = True

    @property
    def shape(self):
        return (24, self.width) if self.kind == "row" else (self.width, 24)

    def run(self, function, device):
        work = functools.partial(function, self, device)
        return run_ranks(work, self.tp, device=device, timeout=300)


def build(case, device):
    if device == "npu":
        import mindspeed.megatron_adaptor  # noqa: F401  (it has to come before Megatron)
    import peft
    from megatron.core import tensor_parallel
    from megatron.core.extensions import transformer_engine as te
    from megatron.core.transformer import MegatronModule, TransformerConfig

    from mcore_gradfix.harness.layout import Layout

    take_npu_branch(case.npu_branch)
    if case.patched:
        mcore_gradfix.apply(strict=True, skip="lora_seed")  # it would draw other weights
    layout = Layout(case.tp, case.sp)
    layout.initialize()
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=4, **layout.config)

    outputs, inputs = case.shape
    options = {"bias": False, "skip_bias_add": False, "is_expert": False, "config": config}
    if case.kind == "column":
        linear, options["gather_output"] = te.TEColumnParallelLinear, False
    else:
        native = case.base == "native"
        linear = tensor_parallel.RowParallelLinear if native else te.TERowParallelLinear
        options["input_is_parallel"] = True
    model = MegatronModule(config)
    model.linear = linear(inputs, outputs, init_method=config.init_method, **options)
    if case.base == "global":
        model.linear.input_size, model.linear.output_size = inputs, outputs
    lora_config = peft.LoraConfig(r=RANK, lora_alpha=RANK * SCALE, target_modules=["linear"])
    peft.get_peft_model(model, lora_config)
    return model.to(device)


def factor_shape(case, device):
    layer = build(case, device).linear
    return list(getattr(layer, FACTOR[case.kind])["default"].weight.shape)


def built_state(case, device):
    torch.manual_seed(0)
    weights = {name: p.detach().cpu() for name, p in build(case, device).named_parameters()}
    return weights, torch.get_rng_state(), mcore_gradfix.status()["lora_npu_widths"].changes


def unsharded(case):
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = case.shape
    shapes = {
        "x": (TOKENS, inputs),
        "base": (outputs, inputs),
        "a": (RANK, inputs),
        "b": (outputs, RANK),
        "grad_y": (TOKENS, outputs),
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def shard(case, name, tensor, rank):
    """Rank `rank`'s part of an unsharded tensor, or of its gradient."""
    tokens = 0 if case.sp else None
    if case.kind == "row":
        dims = {"x": 1, "base": 1, "a": 1, "b": None, "y": tokens, "grad_y": tokens}
    else:
        dims = {"x": tokens, "base": 0, "a": None, "b": 0, "y": 1, "grad_y": 1}
    return tensor if dims[name] is None else tensor.chunk(case.tp, dims[name])[rank].contiguous()


def forward_backward(case, device):
    model = build(case, device)
    from megatron.core import distributed

    rank = torch.distributed.get_rank()
    local = {name: shard(case, name, t, rank).to(device) for name, t in unsharded(case).items()}
    layer = model.linear
    weights = {
        "base": layer.base_layer.weight,
        "a": layer.lora_A["default"].weight,
        "b": layer.lora_B["default"].weight,
    }
    for name, weight in weights.items():
        if weight.shape == local[name].shape:  # otherwise the forward pass has to show it
            weight.data.copy_(local[name])
    ddp_config = distributed.DistributedDataParallelConfig()
    ddp = distributed.DistributedDataParallel(model.config, ddp_config, model)

    x = local["x"].requires_grad_()
    y, _ = layer(x.unsqueeze(1))
    y.squeeze(1).backward(local["grad_y"])
    distributed.finalize_model_grads([ddp])
    found = {
        "y": y.squeeze(1),
        "x": x.grad,
        "a": weights["a"].main_grad,
        "b": weights["b"].main_grad,
    }
    return {name: tensor.detach().cpu() for name, tensor in found.items()}


def assert_matches_the_matrices(case, device):
    t = {name: tensor.double().requires_grad_() for name, tensor in unsharded(case).items()}
    y = t["x"] @ (t["base"] + SCALE * t["b"] @ t["a"]).T
    y.backward(t["grad_y"].detach())
    expected = {"y": y.detach(), "x": t["x"].grad, "a": t["a"].grad, "b": t["b"].grad}
    for rank, found in enumerate(case.run(forward_backward, device)):
        for name, whole in expected.items():
            part = shard(case, name, whole, rank)
            assert found[name].shape == part.shape
            assert (found[name] - part).norm() <= 1e-4 * part.norm(), (rank, name)


def assert_built_as_unpatched(case, device):
    before = replace(case, patched=False).run(built_state, device)
    for (weights, rng, changes), (old_weights, old_rng, _) in zip(
        case.run(built_state, device), before, strict=True
    ):
        torch.testing.assert_close(weights, old_weights, rtol=0, atol=0)
        assert torch.equal(rng, old_rng)
        assert not changes


@pytest.fixture(autouse=True)
def bridge_imported_once(device):
    if device == "cpu":
        import mcore_bridge.tuners  # noqa: F401


@pytest.mark.parametrize(
    ("kind", "too_narrow", "right"), [("row", [8, 512], [8, 1024]), ("column", [512, 8], [1024, 8])]
)
def test_the_sharded_factor_is_divided_twice_until_patched(kind, too_narrow, right, device):
    assert Case(kind, tp=2, patched=False).run(factor_shape, device) == [too_narrow] * 2
    assert Case(kind, tp=2).run(factor_shape, device) == [right] * 2


@pytest.mark.parametrize("kind", FACTOR)
@pytest.mark.parametrize(
    ("tp", "sp"),
    [
        (1, False),
        (2, False),
        (2, True),
        *(pytest.param(4, sp, marks=pytest.mark.full) for sp in (False, True)),
    ],
)
def test_output_and_gradients_match_unsharded_matrices(kind, tp, sp, device):
    assert_matches_the_matrices(Case(kind, tp, sp), device)


@pytest.mark.parametrize("kind", FACTOR)
def test_a_local_width_that_tp_does_not_divide(kind, device):
    case = Case(kind, tp=2, width=6)
    with raises_on_a_rank("3 is not divisible by 2"):
        replace(case, patched=False).run(factor_shape, device)
    assert_matches_the_matrices(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Case("row", 2, sp=True, base="native"),
        Case("row", 2, sp=True, base="global"),
        Case("column", 2, sp=True, base="global"),
        Case("row", 2, sp=True, npu_branch=False),
        Case("column", 2, sp=True, npu_branch=False),
    ],
    ids=["native row", "MindSpeed row", "MindSpeed column", "CUDA row", "CUDA column"],
)
def test_layers_that_were_right_are_built_exactly_as_before(case, device):
    assert_built_as_unpatched(case, device)
    assert_matches_the_matrices(case, device)


def add_second_adapter(case, device):
    layer = build(case, device).linear
    options = {"lora_dropout": 0.0, "init_lora_weights": True, "use_rslora": False}
    layer.update_layer("second", 4, lora_alpha=4, lora_bias=False, **options)
    changes = mcore_gradfix.status()["lora_npu_widths"].changes
    return list(layer.lora_A["second"].weight.shape), layer.in_features, changes


def test_a_second_adapter_is_widened_once_too(device):
    changes = ("2 parameters of lora_A built as wide as the base (removed /2)",)
    assert Case("row", 2).run(add_second_adapter, device) == [([4, 1024], 1024, changes)] * 2


def apply_late(case, device):
    model = build(case, device)
    return mcore_gradfix.apply()["lora_npu_widths"].warnings, model.training


@pytest.mark.parametrize("base", ["te", "global"])
def test_apply_says_when_it_came_too_late(base, device):
    (warnings, _), _ = Case("row", 2, base=base, patched=False).run(apply_late, device)
    assert len(warnings) == (base == "te")
    assert all("came too late" in warning for warning in warnings)
