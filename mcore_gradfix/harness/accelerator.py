"""All that differs when the ranks are GPUs or NPUs. Until `use` is called, they are CPU ranks.

Nothing sets a default device: that would hide a patch which leaves a tensor on the host.
"""

import copy
import functools
import importlib
import importlib.util
import io
import os
import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from ..compare.errors import CannotJudge
from ..cpu import run_ranks
from . import driver, mindspeed

T = TypeVar("T")

DEVICES = ("cpu", "cuda", "npu")
_EXACT_FP32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
_STARTING_SECONDS = 300  # for a new interpreter's imports, and for compiling kernels
_used = SimpleNamespace(device="cpu", modules=(), count=0, forks=False)


def in_use() -> str:
    return str(_used.device)


def tolerance(device: str) -> float:
    """In fp32. An accelerator's leaves room for a fused kernel that rounds to TF32 all the same."""
    return 1e-4 if device == "cpu" else 5e-3


def none_of(device: str) -> str:
    return f"--device {device} was asked for, but torch sees no such device"


def names(device: str) -> list[str]:
    """Of the visible devices of one kind."""
    return driver.elsewhere(_names, device)


def _names(device: str) -> list[str]:
    if device == "npu" and importlib.util.find_spec("torch_npu") is None:
        return []
    of_kind = driver.interface(device)
    count = of_kind.device_count() if of_kind.is_available() else 0
    return [of_kind.get_device_name(number) for number in range(count)]


def use(device: str, modules: Sequence[str]) -> None:
    """Import the real stack in place of the CPU stack. It is for good."""
    os.environ.update(_EXACT_FP32)
    if not (count := len(names(device))):
        raise LookupError(none_of(device))
    with driver.left_alone(device):
        _import(device, modules)
    forks = driver.works_in_a_fork(device)
    vars(_used).update(device=device, modules=tuple(modules), count=count, forks=forks)


def _import(device: str, modules: Sequence[str]) -> None:
    if device == "npu" and any(name.startswith("megatron") for name in modules):
        mindspeed.load()
    for name in modules:
        importlib.import_module(name)


def launch(work: Callable[[], T], world_size: int, timeout: float = 120, **limits: Any) -> list[T]:
    """`run_ranks` on the device in use. The tensors that come back are on the host."""
    if in_use() == "cpu":
        return run_ranks(work, world_size, timeout=timeout, **limits)
    if world_size > _used.count:
        raise CannotJudge(f"{world_size} ranks need a device each, and there are {_used.count}")
    import cloudpickle
    import torch

    sent = functools.partial(_on_a_rank, in_use(), _used.modules, cloudpickle.dumps(work))
    forks = _used.forks and not driver.interface(in_use()).is_initialized()
    # Without `idle`: a rank also sleeps while a compiler works for it.
    limit = timeout + _STARTING_SECONDS
    saved = run_ranks(sent, world_size, timeout=limit, device=in_use(), spawns=not forks)
    return [torch.load(io.BytesIO(each), "cpu", weights_only=False) for each in saved]


def _on_a_rank(device: str, modules: Sequence[str], work: bytes) -> bytes:
    import torch

    _import(device, modules)  # a forked rank has them
    _used.device = device
    if device == "npu":
        driver.interface(device).conv.allow_hf32 = False  # matmul's is off
    torch.save(pickle.loads(work)(), saved := io.BytesIO())
    return saved.getvalue()


def on_device(value: T) -> T:
    """A module, a tensor, or the tensors in a container or in Megatron's `PackedSeqParams`."""
    if in_use() == "cpu":
        return value
    from torch import Tensor, nn
    from torch.utils._pytree import tree_map

    def moved(leaf: Any) -> Any:
        if hasattr(leaf, "cu_seqlens_q"):
            vars(leaf := copy.copy(leaf)).update(on_device(vars(leaf)))
        return leaf.to(in_use()) if isinstance(leaf, Tensor | nn.Module) else leaf

    result: T = tree_map(moved, value)
    return result
