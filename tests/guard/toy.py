"""A model whose gradients are given, in Megatron's real DDP, reductions and optimizer."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch import nn

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout

TP2 = Layout(tp=2, sp=True)
SUM = {"sequence_parallel": True}
AVERAGE = {"average_gradients_across_tp_domain": True}
SHARD = {"tensor_model_parallel": True}

spot = functools.partial(pytest.param, marks=pytest.mark.spot)
"""A case that depends on megatron-core's release."""


def rank():
    return torch.distributed.get_rank()


def noise(shape, *seed):
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    )


def same(shape, name, step):
    return noise(shape, name)


def by_tp_rank(shape, name, step):
    return noise(shape, name, parallel_state.get_tensor_model_parallel_rank())


def zeros(shape, name, step):
    return torch.zeros(shape)


def complete(shape, name, step):
    return noise(shape, name, step, parallel_state.get_data_parallel_rank(True))


def partial(shape, name, step):
    return noise(shape, name, step, rank(), "part")


@dataclass
class Weight:
    gradient: Callable
    """Like `values`, it takes the shape, the name and the step. It may return `None`."""
    tags: dict = field(default_factory=dict)
    values: Callable = same
    shape: tuple = (16, 16)
    frozen: bool = False
    layer: type = nn.Module


SOUND = {
    "summed": Weight(partial, SUM),
    "averaged": Weight(complete, AVERAGE),
    "left": Weight(complete),
    "shard": Weight(partial, SHARD, by_tp_rank),
}
FAULTY = {
    "twice": Weight(complete, SUM),
    "unreduced": Weight(partial),
    "halved": Weight(partial, AVERAGE),
}
FAULTS = {"twice": "counted TP times", "unreduced": "never reduced", "halved": "divided by TP"}


class Model(nn.Module):
    pre_process = post_process = True
    share_embeddings_and_output_weights = False

    def __init__(self, config, weights):
        super().__init__()
        self.config, self.weights = config, weights
        for name, spec in weights.items():
            layer = spec.layer()
            values = spec.values(spec.shape, name, 0).to(config.params_dtype)
            layer.weight = nn.Parameter(values, requires_grad=not spec.frozen)
            vars(layer.weight).update(spec.tags)
            self.add_module(name, layer)

    def __getitem__(self, name):
        return self._modules[name].weight

    def forward(self, step):
        given = {name: spec.gradient(spec.shape, name, step) for name, spec in self.weights.items()}
        return sum((self[name].float() * g).sum() for name, g in given.items() if g is not None)


class Toy:
    def __init__(self, weights, layout=TP2, dtype=torch.float32, ddp=(), optimizer=(), **config):
        if not parallel_state.is_initialized():
            layout.initialize()
        precision = {
            "bf16": dtype is torch.bfloat16,
            "fp16": dtype is torch.float16,
            "params_dtype": dtype,
        }
        self.config = TransformerConfig(
            num_layers=layout.pp,
            hidden_size=8,
            num_attention_heads=4,
            pipeline_dtype=dtype,
            **layout.config,
            **precision,
            **config,
        )
        self.model = Model(self.config, weights)
        ddp_config = DistributedDataParallelConfig(**dict(ddp))
        self.ddp = DistributedDataParallel(self.config, ddp_config, self.model)
        settings = OptimizerConfig(
            lr=1e-2,
            use_distributed_optimizer=ddp_config.use_distributed_optimizer,
            **precision,
            **dict(optimizer),
        )
        self.optimizer = get_megatron_optimizer(settings, [self.ddp], use_gloo_process_groups=False)
        self.steps = 0

    def backward(self):
        self.steps += 1
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.optimizer.scale_loss(self.ddp(self.steps)).backward()
        finalize_model_grads([self.ddp])

    def train(self, steps=1):
        """Returns whether each step updated the weights."""
        updated = []
        for _ in range(steps):
            self.backward()
            updated.append(self.optimizer.step()[0])
        return updated


def guard(mode="warn", **options):
    """With no patch, and with nothing left of an earlier model's report."""
    mcore_gradfix.revert()
    mcore_gradfix.apply(only=[], guard=mode, **options)


def agreed(work, layout=TP2):
    """What `work` returns, which must be the same on every rank."""
    first, *others = run_ranks(work, layout.world_size, timeout=60)
    assert all(other == first for other in others), (first, others)
    return first


def trained(weights, layout=TP2, steps=1, **options):
    guard()
    Toy(weights, layout, **options).train(steps)
    return mcore_gradfix.guard_report()


def report_of(weights, layout=TP2, steps=1, **options):
    return agreed(lambda: trained(weights, layout, steps, **options), layout)


def verdicts(report):
    """By layer. A layer with several has them joined."""
    found = {}
    for finding in report.findings:
        for name in finding.parameters:
            found.setdefault(name.removesuffix(".weight"), []).append(str(finding.verdict))
    return {name: " + ".join(each) for name, each in found.items()}


def unjudged(report, words=""):
    chosen = (each for each in report.unjudged if words in each.why)
    return {name.removesuffix(".weight") for each in chosen for name in each.parameters}
