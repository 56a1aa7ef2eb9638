"""Gradients that no trainer reported, such as a closed form's, as the harness takes them."""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ..compare.step import Step
from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched, run_step

Tensors = Callable[[], dict[str, Tensor]]


def step_of(grads: dict[str, Tensor]) -> Step:
    """Its loss is zero, as it is on the side that it is compared with."""
    norm = math.hypot(*(float(grad.double().norm()) for grad in grads.values()))
    return Step(dist.get_rank() if dist.is_initialized() else 0, 0.0, norm, grads)


def compared(
    found: Tensors, expected: Tensors, layout: Layout, patches: Patches, on_one_rank: Patches = None
) -> Run:
    """What Megatron's ranks find, against what one rank expects. No optimizer gives a norm."""

    def step(tensors: Tensors, where: Layout) -> Step:
        where.initialize()
        return step_of(tensors())

    (reference,) = run_patched(lambda: step(expected, Layout()), 1, on_one_rank)

    def with_that_norm() -> Step:
        return dataclasses.replace(step(found, layout), grad_norm=reference.grad_norm)

    return run_step(with_that_norm, layout.world_size, reference, patches)


def drawn(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def own_shard(whole: Tensor) -> Tensor:
    """Of the last dimension, where TP is the only axis. It is on this rank's device."""
    return on_device(whole.chunk(dist.get_world_size(), -1)[dist.get_rank()].clone())
