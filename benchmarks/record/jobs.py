"""Megatron jobs of a given size: the guard benchmark's, in either dtype."""

import functools
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from mcore_gradfix.check import Layout

from ..cost.guard import build

_TP, _DP = Layout(tp=2, sp=True), Layout(dp=2)


@dataclass(frozen=True)
class Job:
    shape: tuple[int, int]
    """Layers and hidden size."""
    dtype: str
    layout: Layout = _TP
    has_zeros: bool = False
    """Whether each attention's output projection starts at zero, as LoRA's B does."""

    def __str__(self) -> str:
        where = "DP=2, distributed optimizer" if self.layout.dp > 1 else str(self.layout)
        return f"{where}, {self.dtype}{', zeros' * self.has_zeros}"

    def build(self) -> tuple[Any, Any]:
        from megatron.core import distributed, optimizer, transformer

        def with_options(module: Any, name: str, **options: Any) -> Any:
            options = options if self.dtype == "bf16" else {}
            return mock.patch.object(
                module, name, functools.partial(getattr(module, name), **options)
            )

        bf16 = {"bf16": True, "params_dtype": torch.bfloat16}
        with (
            with_options(transformer, "TransformerConfig", **bf16),
            with_options(optimizer, "OptimizerConfig", **bf16),
            with_options(distributed, "DistributedDataParallelConfig", grad_reduce_in_fp32=True),
        ):
            ddp, stepper = build(self.shape, self.layout, distributed=self.layout.dp > 1)
        for name, parameter in ddp.named_parameters():
            if self.has_zeros and name.endswith("linear_proj.weight"):
                parameter.data.zero_()
            if getattr(parameter, "sequence_parallel", False):  # as its reduction leaves it
                torch.distributed.all_reduce(parameter.main_grad)
        return ddp, stepper


LARGE, SMALL, DEEP = (24, 832), (24, 264), (240, 264)
JOBS = (
    Job(SMALL, "bf16"),
    Job(LARGE, "bf16"),
    Job(SMALL, "fp32"),
    Job((12, 264), "bf16", _DP),
    Job(SMALL, "bf16", has_zeros=True),
    Job(LARGE, "fp32"),
    Job((12, 832), "bf16", _DP),
    Job(DEEP, "bf16"),
)


def forward(ddp: Any) -> None:
    tokens = torch.arange(1, 17).view(1, -1)
    ddp(tokens, tokens - 1, None, labels=tokens)


def step_without_update(optimizer: Any) -> None:
    """The recorder does all of its work. Adam and clipping would only make the run longer."""
    stubs = {"prepare_grads": False, "get_grad_norm": 0.0, "step_with_ready_grads": True}
    with mock.patch.multiple(optimizer, **{n: mock.Mock(return_value=v) for n, v in stubs.items()}):
        optimizer.step()
