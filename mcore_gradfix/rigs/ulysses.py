"""A tiny language model on DeepSpeed's real engine and `DistributedAttention`.

Call `cpu.deepspeed.preload_deepspeed()` before importing this.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor, nn
from torch.nn import functional

from ..compare.step import Step
from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched, run_step
from .steps import step_of

LR = 8.0  # large, so that the rounding of a weight is small beside its update
_VOCABULARY, _WIDTH, _HEADS, _LENGTH = 32, 32, 4, 16


class SequenceMpu:
    """The user's part of Ulysses, with the getters of Megatron-DeepSpeed's `mpu`."""

    def __init__(self, sp: int) -> None:
        grid = torch.arange(dist.get_world_size()).view(-1, sp)
        layouts = {
            "sequence": grid,
            "data": grid.T,
            "sequence_data": grid.view(1, -1),
            "model": grid.view(-1, 1),
        }
        for axis, rows in layouts.items():
            group, _ = dist.new_subgroups_by_enumeration(rows.tolist())
            setattr(self, f"get_{axis}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{axis}_parallel_world_size", group.size)
            setattr(self, f"get_{axis}_parallel_rank", group.rank)


class _CausalAttention(nn.Module):
    """On one sample, whose dimension may come before the sequence's or after it."""

    def forward(self, *qkv: Tensor) -> Tensor:
        query, key, value = (tensor.flatten(0, 1).transpose(0, 1)[None] for tensor in qkv)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended[0].transpose(0, 1).reshape(qkv[0].shape).contiguous()


class TinyModel(nn.Module):
    """The same weights on every rank. Without a `group`, attention is plain torch."""

    def __init__(self, group: Any, sparse: bool, experts: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH, sparse=sparse)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.head = nn.Linear(_WIDTH, _VOCABULARY)
        self.attention: Any = _CausalAttention()
        # Several releases that take either order crash if the sequence comes first.
        parameters = inspect.signature(DistributedAttention.forward).parameters
        self._batch_first = group is not None and "batch_dim_idx" in parameters
        if group is not None:
            self.attention = DistributedAttention(self.attention, group, 2, int(self._batch_first))
        self.moe: Any = None
        if experts:
            # Room for every token, so that routing does not depend on a token's neighbours.
            roomy = {"num_experts": 2, "capacity_factor": 2.0, "use_rts": False}
            self.moe = MoE(_WIDTH, nn.Linear(_WIDTH, _WIDTH), **roomy)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """This rank's part of the mean loss: the parts of one sequence add up."""
        tokens, labels = on_device((tokens, labels))
        hidden = self.embedding(tokens)
        qkv = self.qkv(hidden).unflatten(-1, (3, _HEADS, -1)).unbind(2)
        if self._batch_first:
            attended = self.attention(*(each.transpose(0, 1) for each in qkv), 0).transpose(0, 1)
        else:
            attended = self.attention(*qkv)
        hidden = hidden + attended.flatten(2)
        if self.moe is not None:
            hidden = hidden + self.moe(hidden)[0]
        logits = self.head(hidden).flatten(0, 1).float()
        return functional.cross_entropy(logits, labels.flatten(), reduction="sum") / _LENGTH


def sample(number: int) -> Tensor:
    """Tokens and labels, each `[sequence, 1]`: 0.14.2's all-to-all mixes up larger batches."""
    generator = torch.Generator().manual_seed(number)
    return torch.randint(_VOCABULARY, (2, _LENGTH, 1), generator=generator)


@dataclass(frozen=True)
class UlyssesJob:
    sp: int = 1
    dp: int = 1
    zero: int = 0
    accumulation: int = 1
    sparse: bool = False
    experts: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    zero_config: dict[str, Any] = field(default_factory=dict)

    def model(self, mpu: Any = None) -> TinyModel:
        group = mpu.get_sequence_parallel_group() if self.sp > 1 and mpu else None
        return TinyModel(group, self.sparse, self.experts)

    def engine(self, lr: float, mpu: Any = None, model: Any = None) -> Any:
        """Plain SGD without clipping, so that a step's size is the gradient's."""
        deepspeed.init_distributed(dist.get_backend())
        mpu = mpu or SequenceMpu(self.sp)
        model = model or self.model(mpu)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": self.zero, **self.zero_config},
            "zero_allow_untested_optimizer": True,
            **self.config,
        }
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]

    def backward(self, engine: Any, step: int) -> None:
        """All of a step but the update, which is `engine.step()`."""
        data_rank, sequence_rank = divmod(dist.get_rank(), self.sp)
        for micro_step in range(self.accumulation):
            if micro_step:
                engine.step()
            whole = sample((step * self.accumulation + micro_step) * self.dp + data_rank)
            engine.backward(engine(*whole.chunk(self.sp, 1)[sequence_rank].contiguous()))

    def run(self, patches: Patches = None, build: Callable[[], Any] | None = None) -> Run:
        """The first step of the engine that `build` returns, whose learning rate is `LR`."""

        def step() -> Step:
            engine = build() if build else self.engine(LR)
            self.backward(engine, 0)
            return step_of(step_and_measure(engine, LR))

        return run_step(step, self.sp * self.dp, self.reference(), patches)

    def reference(self, record: Path | None = None) -> Step:
        return _plain_autograd(self.dp * self.accumulation, self.sparse, self.experts, record)


def run(layout: Layout, patches: Patches, **job_fields: Any) -> Run:
    """`layout.cp` is Ulysses' size."""
    return UlyssesJob(layout.cp, layout.dp, **job_fields).run(patches)


@functools.cache
def _plain_autograd(samples: int, sparse: bool, experts: bool, record: Path | None) -> Step:
    """The first step's whole batch, in one process and in fp32."""

    def step() -> Step:
        deepspeed.init_distributed(
            dist.get_backend()
        )  # the MoE layer calls a collective even on one rank
        model = on_device(TinyModel(None, sparse, experts))
        for number in range(samples):
            (model(*sample(number)) / samples).backward()
        grads = {name: _grad(parameter) for name, parameter in model.named_parameters()}
        assert all(grad.any() for grad in grads.values())
        torch.optim.SGD(model.parameters(), LR).step()
        return step_of(grads)

    return run_patched(step, 1, {"only": (), "record": record})[0]


def _grad(parameter: Any) -> Tensor:
    grad: Tensor = parameter.grad.to_dense().float().clone()
    return grad


def step_and_measure(engine: Any, lr: float) -> dict[str, Tensor]:
    """Update, and return the gradients that were used.

    Where ZeRO keeps fp32 weights they are read from the update itself, because its own gradient
    getter returns unreduced values on some paths.
    """
    full = deepspeed.utils.safe_get_full_fp32_param
    named = dict(engine.module.named_parameters())
    masters = {name: full(parameter) for name, parameter in named.items()}
    before = {name: weight.clone() for name, weight in masters.items() if weight is not None}
    grads = {name: _grad(parameter) for name, parameter in named.items() if name not in before}
    engine.step()
    return grads | {name: (weight - full(named[name])) / lr for name, weight in before.items()}
