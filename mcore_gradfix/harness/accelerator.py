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

T = TypeVar("T")

DEVICES = ("cpu", "cuda", "npu")
_EXACT_FP32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
_STARTING_SECONDS = 300  # for a new interpreter's imports, and for compiling kernels
_used = SimpleNamespace(device="cpu", modules=(), count=0)


def in_use() -> str:
    return str(_used.device)


def tolerance(device: str) -> float:
    """In fp32. An accelerator's leaves room for a fused kernel that rounds to TF32 all the same."""
    return 1e-4 if device == "cpu" else 5e-3


def none_of(device: str) -> str:
    return f"--device {device} was asked for, but torch sees no such device"


def names(device: str) -> list[str]:
    """Of the visible devices of one kind. It starts their driver, so fork nothing afterwards."""
    import torch

    if device == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return []
        importlib.import_module("torch_npu")
    of_kind = getattr(torch, device)
    count = of_kind.device_count() if of_kind.is_available() else 0
    return [of_kind.get_device_name(number) for number in range(count)]


def use(device: str, modules: Sequence[str]) -> None:
    """Import the real stack in place of the CPU stack. It is for good."""
    os.environ.update(_EXACT_FP32)
    if not (count := len(names(device))):
        raise LookupError(none_of(device))
    if device == "npu":
        importlib.import_module("torch_npu").npu.conv.allow_hf32 = False  # matmul's is off
        if any(name.startswith("megatron") for name in modules):
            # It supplies Transformer Engine, and maps CUDA to the NPU.
            importlib.import_module("mindspeed.megatron_adaptor")
    for name in modules:
        importlib.import_module(name)
    vars(_used).update(device=device, modules=tuple(modules), count=count)


def launch(work: Callable[[], T], world_size: int, timeout: float = 120, **limits: Any) -> list[T]:
    """`run_ranks` on the device in use. The tensors that come back are on the host."""
    if in_use() == "cpu":
        return run_ranks(work, world_size, timeout=timeout, **limits)
    if world_size > _used.count:
        raise CannotJudge(f"{world_size} ranks need a device each, and there are {_used.count}")
    import cloudpickle
    import torch

    sent = functools.partial(_on_a_rank, in_use(), _used.modules, cloudpickle.dumps(work))
    # Without `idle`: a rank also sleeps while a compiler works for it.
    saved = run_ranks(sent, world_size, timeout=timeout + _STARTING_SECONDS, device=in_use())
    return [torch.load(io.BytesIO(each), "cpu", weights_only=False) for each in saved]


def _on_a_rank(device: str, modules: Sequence[str], work: bytes) -> bytes:
    import torch

    use(device, modules)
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
