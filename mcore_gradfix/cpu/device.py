"""Make the CPU stand in for CUDA device 0.

Requests for CUDA memory get CPU memory, whoever makes them. Questions are answered by who asks:
Megatron and Transformer Engine refuse to run without a GPU, while torch, transformers and PEFT
would reach for the driver if they saw one. Under `run --cpu`, the script is told of a GPU too.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # inspects the real torch.cuda classes when it is imported
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

_NEED_A_GPU = ("megatron.", "transformer_engine.", "mcore_bridge.")
_WOULD_USE_THE_DRIVER = (
    *("torch.", "torchao.", "torchvision.", "triton.", "kernels.", "bitsandbytes."),
    *("accelerate.", "datasets.", "deepspeed.", "peft.", "transformers.", "mcore_gradfix."),
)
_ATTENTION_BACKENDS = "transformer_engine.pytorch.attention.dot_product_attention.backends"
_CPU = torch.device("cpu")
_told = SimpleNamespace(script=False)


def install() -> None:
    """Redirect CUDA to the CPU for the rest of the calling thread's life."""
    _replace_torch_cuda()
    _share_the_cpu_generator()
    _put_meshes_on_cpu()
    _CpuAsCuda().__enter__()
    _keep_mode_during_backward()


def tell_the_script_too() -> None:
    """So that it takes the path that it would on a GPU."""
    _told.script = True


def _asker() -> FrameType:
    """The frame of our caller's caller. Another mode in between only passes the call on."""
    frame = sys._getframe(3)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:
        frame = frame.f_back
    return frame


def _caller_needs_a_gpu() -> bool:
    """Whether the code that called our caller is to be told of one."""
    caller = str(_asker().f_globals.get("__name__"))
    if _told.script:
        return not f"{caller}.".startswith(_WOULD_USE_THE_DRIVER)
    return caller.startswith(_NEED_A_GPU)


def _caller_insists_on_half() -> bool:
    """Whether that code is the assertion which keeps fp32 from cuDNN's attention kernel."""
    frame = _asker()
    return (
        frame.f_code.co_name == "<genexpr>"
        and "bfloat16" in frame.f_code.co_names
        and frame.f_globals.get("__name__") == _ATTENTION_BACKENDS
    )


def _caller_refuses_cpu() -> bool:
    """Whether that code is the check before mcore-bridge's sparse attention kernel."""
    return _asker().f_code.co_name == "qsa_sparse_attention_thd"


def _caller_wants_the_host() -> bool:
    """Whether it asks of a batch's lengths in Megatron-Bridge, or of an offloaded weight's copy."""
    name = (frame := _asker()).f_code.co_name
    is_offloaded = name == "_get_sub_optimizer_param_groups" and frame.f_locals.get("cpu_copy")
    return bool(is_offloaded) or name == "_trim_padded_cu_seqlens_for_cp"


def on_cpu(device: Any) -> Any:
    if isinstance(device, torch.device):
        return _CPU if device.type == "cuda" else device
    if isinstance(device, str):
        return "cpu" if device.startswith("cuda") else device
    return _CPU if type(device) is int else device


class _CpuAsCuda(TorchFunctionMode):
    """A mode, not wrappers: TorchScript cannot compile code that calls a wrapped factory."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False

        name = getattr(func, "__name__", None)
        if name == "__get__" and func.__self__ is torch.Tensor.is_cuda:
            return not args[0].is_meta and _caller_needs_a_gpu() and not _caller_wants_the_host()
        if name == "__get__" and func.__self__ is torch.Tensor.dtype and _caller_insists_on_half():
            return torch.bfloat16
        if name == "__get__" and func.__self__ is torch.Tensor.device and _caller_refuses_cpu():
            return torch.device("cuda", 0)
        if name == "type" and len(args) == 1 and not kwargs and _caller_needs_a_gpu():
            return func(*args).replace("torch.", "torch.cuda.")
        if name in ("cuda", "pin_memory"):
            return args[0].to(_CPU)
        if name == "to" and len(args) > 1:
            args = (args[0], on_cpu(args[1]), *args[2:])
        elif name in ("device", "_parse_to") and args and type(args[0]) is int:
            args = (f"cuda:{args[0]}", *args[1:])
        return func(*args, **kwargs)


def _keep_mode_during_backward() -> None:
    """`Tensor.backward` leaves the mode, like any call through it, but backward allocates too."""
    run_backward = torch.autograd.graph._engine_run_backward

    def run_backward_on_cpu(*args: Any, **kwargs: Any) -> Any:
        with _CpuAsCuda():
            return run_backward(*args, **kwargs)

    vars(torch.autograd).update(_engine_run_backward=run_backward_on_cpu)


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class Event:
    """CPU work is done when its call returns, so there is never anything to wait for."""

    __init__ = record = wait = synchronize = _returning(None)
    query = _returning(True)
    elapsed_time = _returning(1.0)  # scripts divide by it


class Stream:
    __init__ = wait_stream = wait_event = synchronize = _returning(None)
    query = _returning(True)
    record_event = _returning(Event())
    cuda_stream, device = 0, _CPU


class _OnDevice(torch.cuda.device):
    def __init__(self, device: Any) -> None:
        super().__init__(-1)  # torch's own way to select nothing


def _replace_torch_cuda() -> None:
    ampere = SimpleNamespace(
        name="CPU", major=8, minor=0, multi_processor_count=1, total_memory=2**36
    )
    no_context = _returning(contextlib.nullcontext())
    replacements = {
        "is_available": lambda: _caller_needs_a_gpu(),
        "device_count": lambda: _caller_needs_a_gpu() * int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "current_device": _returning(0),
        "get_device_properties": _returning(ampere),
        "get_device_capability": _returning((ampere.major, ampere.minor)),
        "is_current_stream_capturing": _returning(False),
        "Event": Event,
        "Stream": Stream,
        "current_stream": _returning(Stream()),
        "default_stream": _returning(Stream()),
        "stream": no_context,
        "device": _OnDevice,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), _returning(0)),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), _returning(0)),
        "mem_get_info": _returning((ampere.total_memory, ampere.total_memory)),
        "reset_peak_memory_stats": _returning(None),
        "is_bf16_supported": _returning(True),
        "set_device": _returning(None),
        "set_stream": _returning(None),
        "synchronize": _returning(None),
        "empty_cache": _returning(None),
    }
    vars(torch.cuda).update(replacements)
    torch.Tensor.record_stream = _returning(None)  # type: ignore[method-assign]
    vars(torch.cuda.nvtx).update(
        range_push=_returning(None), range_pop=_returning(None), range=no_context
    )


def _share_the_cpu_generator() -> None:
    """Random kernels draw from the CPU's generator, so Megatron's tracker must steer that one."""
    generator = torch.default_generator
    functions: dict[str, Any] = {
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }
    vars(torch.cuda.random).update(functions)
    vars(torch.cuda).update(
        functions,
        default_generators=(generator,),
        _lazy_init=_returning(None),
        _lazy_call=lambda callback, **kwargs: callback(),
    )
    # The tracker expects two generators, and would report every draw as a stray one.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


def _put_meshes_on_cpu() -> None:
    from_group = DeviceMesh.from_group

    def from_group_on_cpu(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        return from_group(group, "cpu", *args, **kwargs)

    DeviceMesh.from_group = staticmethod(from_group_on_cpu)  # type: ignore[method-assign]
