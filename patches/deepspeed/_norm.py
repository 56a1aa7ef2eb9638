"""The norm of gradients that each data-parallel rank holds whole, as it does without ZeRO."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from mcore_gradfix.frameworks.deepspeed import expert_group
from mcore_gradfix.patching.trial import Blank, Inert, Trial

from ._engine import ENGINE

CLIP = f"{ENGINE}.clip_fp32_gradients"
UTILITIES, CLIP_BY_NORM = "deepspeed.runtime.utils", "clip_grad_norm_"


def is_split_over_experts(parameters: Iterable[Any]) -> bool:
    return any(_ranks_of(name).size() > 1 for name in {*map(expert_group, parameters)} - {""})


def true_norm(parameters: Iterable[Any], mpu: Any) -> Any:
    """Each distinct element counts once. It stays on the device."""
    import torch
    import torch.distributed as dist

    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.utils import bwc_tensor_model_parallel_rank, is_model_parallel_parameter
    from deepspeed.utils import groups

    zero = torch.zeros((), dtype=torch.float32, device=get_accelerator().current_device_name())
    is_first = bwc_tensor_model_parallel_rank(mpu) == 0
    norms: dict[str, list[Any]] = {"": []}  # by expert group, which all its ranks have to visit
    for parameter in parameters:
        counted = norms.setdefault(name := expert_group(parameter), [])
        if parameter.grad is None or getattr(parameter, "ds_pipe_replicated", False):
            continue
        if name or is_first or is_model_parallel_parameter(parameter):
            grad = (
                parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
            )
            counted.append(torch.linalg.vector_norm(grad, dtype=torch.float32))
    squares = {name: torch.stack([zero, *each]).square().sum() for name, each in norms.items()}
    total = squares.pop("")
    for name in sorted(squares):
        dist.all_reduce(squares[name], group=_ranks_of(name))
        if is_first or groups._get_expert_model_parallel_world_size() > 1:
            total += squares[name]
    if mpu is not None:
        dist.all_reduce(total, group=mpu.get_model_parallel_group())
    return total.sqrt()


def clipping_factor(norm: Any, threshold: float) -> Any:
    return (threshold / (norm + 1e-6)).clamp(max=1.0)


def clip_by_true_norm(engine: Any) -> Any:
    norm = true_norm(engine.module.parameters(), engine.mpu)
    factor = clipping_factor(norm, engine.gradient_clipping())
    for parameter in engine.module.parameters():
        if parameter.grad is not None:
            parameter.grad.data.mul_(factor)
    return norm


@contextlib.contextmanager
def trial_of_clipping(**stand_ins: Any) -> Iterator[tuple[Trial, Any]]:
    """With a weight whose gradient is 3, on ranks whose collectives change nothing."""
    import torch

    accelerator = Blank(current_device_name=lambda: "cpu", FloatTensor=torch.tensor)
    collectives = {"all_reduce": Inert(), "get_world_size": lambda *_, **__: 1}
    with Trial(
        CLIP_BY_NORM, collectives, get_accelerator=lambda: accelerator, **stand_ins
    ) as trial:
        weight = torch.zeros(1, dtype=torch.float32)
        weight.grad = weight + 3
        yield trial, weight


def _ranks_of(name: str) -> Any:
    from deepspeed.utils import groups

    return groups._get_expert_parallel_group(name)
