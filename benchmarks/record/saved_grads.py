"""Megatron's `save_grads`, and our comparison of what it saves: it comes with none.

It is in `megatron.training`, which the base stack's wheel lacks. So that one function is compiled
from a later release's installed source, and runs in the same process as the other tools.
"""

import ast
import functools
import os
import statistics
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mcore_gradfix.diff.tolerance import Tolerance
from stacks import folder_of

STACK = "mcore-0.21.0"
_CHUNK = "model_chunk0"


@functools.cache
def compiled() -> Any:
    path = folder_of(STACK) / "megatron" / "training" / "checkpointing.py"
    body = ast.parse(path.read_text()).body
    found: list[ast.stmt] = [each for each in body if getattr(each, "name", "") == "save_grads"]
    return compile(ast.Module(found, []), path, "exec")


def save(folder: Path, gradients: Mapping[str, Tensor], mpu: Any) -> None:
    """As Megatron's `train_step` calls it."""
    scope: dict[str, Any] = {"os": os, "torch": torch, "datetime": datetime, "mpu": mpu}
    scope["print_rank_0"] = lambda _: None
    exec(compiled(), scope)
    on_host = {name: gradient.cpu() for name, gradient in gradients.items()}
    scope["save_grads"](str(folder), {_CHUNK: on_host}, 1, "wgrads")


def places(dp: int, tp: int) -> Any:
    """What it asks of `parallel_state`, for a job that is not Megatron's."""
    return SimpleNamespace(
        get_expert_data_parallel_rank=lambda: dp,
        get_tensor_model_parallel_rank=lambda: tp,
        get_expert_model_parallel_rank=lambda: 0,
        get_pipeline_model_parallel_rank=lambda: 0,
        get_expert_model_parallel_world_size=lambda: 1,
        get_pipeline_model_parallel_world_size=lambda: 1,
    )


def differing(reference: Path, other: Path, allowed: Tolerance) -> list[str]:
    """Shards are joined along the dimension in which they are short, which fits this model."""
    (ours,), theirs = (
        [torch.load(path)[_CHUNK] for path in sorted(folder.rglob("*.pth"))]
        for folder in (reference, other)
    )
    typical = statistics.median(map(_rms, ours.values()))

    def is_off(wanted: Tensor, parts: list[Tensor]) -> bool:
        short = [dim for dim, size in enumerate(parts[0].shape) if size != wanted.shape[dim]]
        floor, size = allowed.noise * typical, _rms(wanted)
        return any(
            _rms(found.double() - wanted) > max(floor, allowed.error * size)
            or abs(_rms(found) - size) > max(floor, allowed.scale * size)
            for found in ([torch.cat(parts, short[0])] if short else parts)
        )

    return [name for name, each in ours.items() if is_off(each, [rank[name] for rank in theirs])]


def _rms(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())
