"""Answer the other ways in which a script names CUDA or NCCL. The frameworks need none of them."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils._device import DeviceContext

from .device import on_cpu


@functools.cache
def install() -> None:
    def dropped(_: Any) -> None:
        return None

    groups = {"backend": _on_gloo, "device_id": dropped, "pg_options": dropped}
    for namespace in (dist, distributed_c10d):
        _convert(namespace, "init_process_group", **groups)
        _convert(namespace, "new_group", **groups)
        _convert(namespace, "barrier", device_ids=dropped)
    _convert(DistributedDataParallel, "__init__", device_ids=dropped, output_device=dropped)
    _convert(device_mesh.DeviceMesh, "__init__", device_type=on_cpu)
    _convert(torch.autocast, "__init__", device_type=on_cpu)
    _convert(torch.amp.GradScaler, "__init__", device=on_cpu)
    _convert(DeviceContext, "__init__", device=on_cpu)  # for a default device
    if not dist.is_nccl_available():  # a CPU build. Megatron builds options that are then dropped
        vars(dist)["ProcessGroupNCCL"] = type("ProcessGroupNCCL", (), {"Options": _Options})
    torch.serialization.register_package(0, dropped, _stays_on_cpu)


class _Options:
    def __init__(self, **_: Any) -> None:
        self.config = SimpleNamespace()


def _on_gloo(backend: Any) -> Any:
    return "gloo" if "nccl" in str(backend).lower() else backend


def _stays_on_cpu(storage: Any, location: str) -> Any:
    return storage if location.startswith("cuda") else None


def _convert(owner: Any, name: str, **conversions: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def converted(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        for argument in conversions.keys() & call.arguments.keys():
            call.arguments[argument] = conversions[argument](call.arguments[argument])
        return original(*call.args, **call.kwargs)

    setattr(owner, name, converted)
