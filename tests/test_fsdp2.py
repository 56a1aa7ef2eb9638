"""`reduce_sum` on real FSDP2 and HSDP, against one process that sees the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from mcore_gradfix.cpu import RankError, run_ranks
from mcore_gradfix.fsdp2 import reduce_sum

WIDTH, EXPERTS, MICRO_BATCHES = 8, 3, 2
# A gradient passes through about ten bf16 roundings of at most eps / 2, which add in quadrature.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2 * torch.finfo(torch.bfloat16).eps}


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x, summed):
        """The output, and these tokens' part of losses that use every rank's statistics."""
        logits = self.router(x).float()
        probs = logits.softmax(-1)
        chosen = nn.functional.one_hot(x[:, :EXPERTS].argmax(-1), EXPERTS)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        counts = summed(chosen.sum(0).float())
        balancing = EXPERTS * probs.sum(0) @ counts / counts.sum() ** 2
        z_loss = logits.logsumexp(-1).square().sum() / counts.sum()
        return ((probs * chosen)[..., None] * outputs).sum(1).to(x.dtype), balancing + z_loss


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.moe = MixtureOfExperts()
        self.head = nn.Linear(WIDTH, 5)
        self.gain = nn.Parameter(1 + torch.rand(5))
        self.rare_bias = nn.Parameter(torch.rand(()))  # only some ranks have a use for it
        self.unused = nn.Parameter(torch.rand(2))

    def forward(self, x, all_tokens, summed):
        hidden, auxiliary = self.moe(x, summed)
        y = self.head(hidden).float() * self.gain
        if (rare := x[:, -1] == 0).any():
            y = y + rare[:, None] * self.rare_bias
        return (y - 1).square().sum() / all_tokens + auxiliary / MICRO_BATCHES


def tokens(rank, micro_batch):
    generator = torch.Generator().manual_seed(10 * rank + micro_batch)
    x = torch.randn(3 + 5 * rank + micro_batch, WIDTH, generator=generator).bfloat16().float()
    x[0, -1] *= rank != 1
    return x


def count_tokens(world):
    return sum(len(tokens(r, m)) for r in range(world) for m in range(MICRO_BATCHES))


def in_one_process(world):
    model = Model()
    for micro_batch in range(MICRO_BATCHES):
        x = torch.cat([tokens(rank, micro_batch) for rank in range(world)])
        model(x, count_tokens(world), summed=lambda counts: counts).backward()
    return gradients(model)


def gradients(model):
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in grads.items()}


def sharded(shape, dtype=torch.float32):
    names = ("replicate", "shard")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    model = Model()
    ignored = {model.gain, model.rare_bias, model.unused}
    for module in (*model.moe.experts, model.moe, model):
        policy = MixedPrecisionPolicy(param_dtype=dtype)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=ignored)
    return model


def over_ranks(counts):
    dist.all_reduce(counts)
    return counts


def backward(model, defer_sync=False):
    for micro_batch in range(MICRO_BATCHES):
        model.set_requires_gradient_sync(not defer_sync or micro_batch == MICRO_BATCHES - 1)
        x = tokens(dist.get_rank(), micro_batch)
        model(x, count_tokens(dist.get_world_size()), over_ranks).backward()


def wrong(work, world, dtype=torch.float32):
    (expected,) = run_ranks(lambda: in_one_process(world), 1)
    return {
        name
        for grads in run_ranks(work, world)
        for name in expected.keys() | grads.keys()
        if name not in expected.keys() & grads.keys()
        or not (grads[name] - expected[name]).norm() <= TOLERANCE[dtype] * expected[name].norm()
    }


@pytest.mark.parametrize(
    ("shape", "dtype", "defer_sync"),
    [
        ((2,), torch.float32, False),
        ((3,), torch.float32, True),
        ((2,), torch.bfloat16, True),
        ((2, 2), torch.float32, False),
        ((2, 2), torch.float32, True),
        ((2, 2), torch.bfloat16, False),
        ((2, 1), torch.float32, False),
    ],
    ids=str,
)
def test_every_parameter_gets_the_gradient_of_the_global_loss(shape, dtype, defer_sync):
    def work():
        model = sharded(shape, dtype)
        summed = reduce_sum(model)
        for _ in range(2):
            model.zero_grad()
            backward(model, defer_sync)
            summed.finish()
        return gradients(model)

    assert not wrong(work, torch.Size(shape).numel(), dtype)


def test_setting_the_root_alone_leaves_nested_and_ignored_parameters_wrong():
    def work():
        model = sharded((2,))
        model.set_gradient_divide_factor(1.0)
        model.set_force_sum_reduction_for_comms(True)
        backward(model)
        return gradients(model)

    assert {name.split(".")[0] for name in wrong(work, 2)} == {"moe", "gain", "rare_bias"}


def test_finishing_twice_sums_once_and_excluded_parameters_are_left():
    def work():
        model = sharded((2,))
        summed = reduce_sum(model, exclude=[model.gain])
        backward(model)
        summed.finish()
        summed.finish()
        torch.optim.SGD(model.parameters(), lr=0.0, foreach=False).step()
        return gradients(model)

    assert wrong(work, 2) == {"gain"}


def test_stepping_without_finish_is_an_error():
    def work():
        model = sharded((2,))
        reduce_sum(model)
        backward(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    with pytest.raises(RankError, match=r"ignores gain, .* call finish\(\)"):
        run_ranks(work, 2)


def gradient_of_an_ignored_dtensor(placement):
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Linear(2, 2)
    model.extra = nn.Parameter(distribute_tensor(torch.ones(2), mesh, [placement]))
    summed = reduce_sum(fully_shard(model, mesh=mesh, ignored_params={model.extra}))
    (model.extra.to_local().sum() * (1 + dist.get_rank())).backward()
    summed.finish()
    return model.extra.grad.to_local().tolist()


def test_a_replicated_dtensor_is_summed():
    assert run_ranks(lambda: gradient_of_an_ignored_dtensor(Replicate()), 2) == [[3, 3]] * 2


def test_a_dtensor_that_is_sharded_over_the_same_ranks_is_refused():
    with pytest.raises(RankError, match=r"ValueError: extra is Shard.* pass the parameter in excl"):
        run_ranks(lambda: gradient_of_an_ignored_dtensor(Shard(0)), 2)


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(ValueError, match="call reduce_sum after fully_shard"):
        reduce_sum(nn.Linear(1, 1))
