"""Import any DeepSpeed release on its own CPU accelerator, made to answer as a GPU does.

DeepSpeed then takes the branches for streams and events that every real job takes.
"""

import contextlib
import functools
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "broadcast"),
    *("reduce", "reduce_scatter", "reduce_scatter_tensor"),
)


@functools.cache
def install() -> None:
    """It comes before DeepSpeed is imported."""
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    os.environ["LOCAL_SIZE"] = "1"  # or it runs numactl to count its devices
    # 0.14 imports two names that numpy and torch have dropped, and trains without them.
    register_post_import_hook(_supply_buffer_size, "numpy")
    register_post_import_hook(_supply_socket, "torch.distributed.elastic.agent.server.api")
    register_post_import_hook(_leave_reductions_to_gloo, "deepspeed.comm.torch")
    register_post_import_hook(_answer_as_a_gpu, "deepspeed.accelerator.cpu_accelerator")
    register_post_import_hook(_sort_by_dtype, "deepspeed.runtime.zero.stage_1_and_2")


def preload_deepspeed() -> None:
    from . import accelerate

    install()
    accelerate.install()
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        importlib.import_module("deepspeed")
        importlib.import_module("torch._dynamo")  # or each rank does, for its optimizer
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.")  # deprecations
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)


def hide_what_needs_a_gpu() -> None:
    """transformers imports these if it can: slowly, and through PEFT also Transformer Engine."""
    for optional in ("peft", "datasets"):
        sys.modules.setdefault(optional, None)  # type: ignore[arg-type]


def _supply_buffer_size(numpy: ModuleType) -> None:
    vars(numpy).setdefault("BUFSIZE", io.DEFAULT_BUFFER_SIZE)


def _supply_socket(api: ModuleType) -> None:
    from torch.distributed.elastic.utils.distributed import get_socket_with_port

    vars(api).setdefault("_get_socket_with_port", get_socket_with_port)


def _leave_reductions_to_gloo(comm: ModuleType) -> None:
    """Its shared-memory all-reduce would compile for minutes."""
    vars(comm).update(build_shm_op=lambda: None)
    for name in _COLLECTIVES:
        setattr(comm.TorchBackend, name, _in_order(getattr(comm.TorchBackend, name)))
    comm.TorchBackend.all_gather_coalesced = _gather_each


def _gather_each(backend: Any, outputs: Any, inputs: Any, group: Any = None, **_: Any) -> Any:
    """gloo cannot coalesce gathers, as MiCS does."""
    pairs = zip(outputs, inputs, strict=True)
    return [backend.all_gather_into_tensor(*each, group=group, async_op=True) for each in pairs][-1]


def _in_order(collective: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL ends a group's collectives in their order, so ZeRO-3 waits for only its last gather.

    gloo runs them on several threads, and would leave weights that are still being written.
    """

    @functools.wraps(collective)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (work := collective(*args, **kwargs)) is not None:
            work.wait()
        return work

    return run


def _answer_as_a_gpu(module: ModuleType) -> None:
    import torch

    from .device import Event, Stream

    accelerator = module.CPU_Accelerator
    for name in (
        "is_synchronized_device",
        "resolves_data_dependency",
        "handles_memory_backpressure",
    ):
        setattr(accelerator, name, lambda _: False)
    accelerator.use_host_timers = lambda _: True
    accelerator.Stream, accelerator.Event = property(lambda _: Stream), property(lambda _: Event)
    accelerator.current_stream = accelerator.default_stream = lambda *_, **__: Stream()
    torch.Tensor.record_stream = lambda *_: None  # type: ignore[method-assign]
    accelerator.current_device = lambda _: "cpu"  # or its rank, which names no device
    accelerator.is_fp16_supported = lambda _: True
    accelerator.supported_dtypes = lambda _: [torch.float, torch.half, torch.bfloat16]
    # The norm of an MoE model passes it a number, which `torch.FloatTensor` would take for a size.
    accelerator.FloatTensor = property(lambda _: functools.partial(torch.tensor, dtype=torch.float))
    # With memory to spare, 0.18.7 to 0.18.9 flatten weights in a way that crashes on a CPU.
    accelerator.available_memory = lambda *_, **__: 0


def _sort_by_dtype(zero: ModuleType) -> None:
    """Older releases match names such as `torch.cuda.FloatTensor`, and so reduce nothing here."""

    def split(tensors: list[Any]) -> list[list[Any]]:
        dtypes = sorted({each.dtype for each in tensors}, key=str)
        return [[each for each in tensors if each.dtype == dtype] for dtype in dtypes]

    vars(zero).update(split_half_float_double=split)
