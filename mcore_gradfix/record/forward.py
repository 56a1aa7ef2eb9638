"""What the forward passes of a step show: the models, their samples, and the coarsest dtype.

Samples are kept as counts of hashed values. DP, CP and packing only move values between ranks,
and TP, PP and recomputation multiply all the counts alike.
"""

import inspect
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from ..frameworks.pytorch import local
from .file import SAMPLE_BUCKETS
from .fingerprint import address_of, chunks, hashed

_NOT_A_SAMPLE = re.compile("mask|position|seq|len|idx|index|offset|label|target|num_|type|grid")
_INPUTS = ("input_ids", "pixel_values")
_TOKEN_MULTIPLIER, _TOKEN_SHIFT = 2654435761, 25  # Knuth's, and the top of 32 bits
_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class ForwardPasses:
    """`guarded` wraps what must not raise into the job."""

    def __init__(self, guarded: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
        self.dtypes: set[str] = set()
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._outermost: nn.Module | None = None
        self._counts: dict[tuple[str, torch.device], Tensor] = {}
        register = modules.register_module_forward_hook
        options = inspect.signature(register).parameters.keys() & {"with_kwargs", "always_call"}
        self._handles = [
            modules.register_module_forward_pre_hook(_in_eager_mode(self._before)),
            register(_in_eager_mode(guarded(self._after)), **dict.fromkeys(options, True)),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
            # torch leaves this entry behind, and torch.compile takes it for a hook.
            getattr(modules, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)

    @property
    def models(self) -> list[nn.Module]:
        """The outermost modules with parameters to train, in the order of their first call."""
        return [*self._models]

    def take_samples(self) -> dict[str, list[int]]:
        """The counts since the last time, for each kind of input."""
        counts, self._counts = self._counts, {}
        found: dict[str, Tensor] = {}
        for (kind, _), on_device in counts.items():
            found[kind] = on_device.cpu() + found.get(kind, 0)
        return {kind: total.tolist() for kind, total in found.items()}

    def note_dtype(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and tensor.dtype in _DTYPES:
            self.dtypes.add(_DTYPES[tensor.dtype])

    def _before(self, module: nn.Module, _: Any) -> None:
        if self._outermost is None:
            self._outermost = module

    def _after(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        """`rest` is the keyword arguments, if torch has them to give, and the output."""
        if is_outermost := module is self._outermost:
            self._outermost = None
        output = rest[-1]
        self.note_dtype(output[0] if type(output) is tuple and output else output)
        if vars(module).get("fp8") is True:  # a layer of Transformer Engine's
            self.dtypes.add("fp8")
        elif isinstance(output, Tensor) and _multiplies_in_tf32(module, output.device.type):
            self.dtypes.add("tf32")
        if is_outermost and _is_training_pass(module):
            self._models[module] = None
            kwargs = rest[0] if len(rest) > 1 else {}
            is_first = module is next(iter(self._models))
            for kind, values in _samples(args, kwargs, is_first):
                self._count(kind, local(values).detach().reshape(-1))

    def _count(self, kind: str, values: Tensor) -> None:
        if values.is_cuda and torch.cuda.is_current_stream_capturing():
            return  # or it would be replayed for ever
        counts = self._counts.setdefault(
            (kind, values.device), values.new_zeros(SAMPLE_BUCKETS, dtype=torch.int64)
        )
        for chunk in chunks(values):
            if chunk.is_floating_point():
                addresses = address_of(hashed(chunk))
            else:  # labels that do not count are negative, and padding adds more of them
                products = chunk.long().clamp(0, 2**31 - 1) * _TOKEN_MULTIPLIER
                addresses = (products >> _TOKEN_SHIFT) & (SAMPLE_BUCKETS - 1)
            counts.scatter_add_(0, addresses, torch.ones_like(addresses))


def _in_eager_mode(hook: Callable[..., None]) -> Callable[..., None]:
    """torch.compile then traces nothing of ours, and builds the graph that it would have."""

    def call(*args: Any) -> None:
        if not torch.compiler.is_compiling():
            hook(*args)

    return call


def _is_training_pass(module: nn.Module) -> bool:
    """Not evaluation, a frozen model, a data transform, or a recomputation in the backward pass."""
    return (
        torch.is_grad_enabled()
        and torch._C._current_graph_task_id() == -1
        and any(parameter.requires_grad for parameter in module.parameters())
    )


def _samples(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], is_first: bool
) -> Iterator[tuple[str, Tensor]]:
    """Only the first model's inputs are data: a later one's may be computed, and so rounded."""
    first = args[0] if args else None
    while isinstance(first, tuple | list) and first:
        first = first[0]
    named = {**first, **kwargs} if isinstance(first, Mapping) else kwargs
    if _is_data(labels := named.get("labels")) and not labels.is_floating_point():
        yield "labels", labels
    if not is_first:
        return
    if isinstance(first, Tensor) or named.keys() & _INPUTS:
        inputs = [first, *map(named.get, _INPUTS)]
    else:
        inputs = [value for name, value in named.items() if not _NOT_A_SAMPLE.search(str(name))]
    for values in filter(_is_data, inputs):
        yield "values" if values.is_floating_point() else "tokens", values


def _is_data(value: Any) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_complex() or value.is_meta or value.is_nested)
    )


def _multiplies_in_tf32(module: nn.Module, device: str) -> bool:
    """Accelerators may multiply fp32 with 10 bits of its mantissa. Ascend calls that HF32."""
    is_convolution = isinstance(module, nn.modules.conv._ConvNd)
    if device == "npu":
        npu = sys.modules["torch_npu"].npu
        return bool(npu.matmul.allow_hf32 or (is_convolution and npu.conv.allow_hf32))
    if device != "cuda" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    cuda, cudnn = (
        torch.backends.cuda.matmul,
        getattr(torch.backends.cudnn, "conv", torch.backends.cudnn),
    )
    is_engine = hasattr(module, "fp8_meta")  # Transformer Engine's layers always do
    return is_engine or _allows_tf32(cuda) or (is_convolution and _allows_tf32(cudnn))


def _allows_tf32(backend: Any) -> bool:
    """From torch 2.9 on, reading `allow_tf32` raises once `fp32_precision` has been set."""
    if hasattr(backend, "fp32_precision"):
        return bool(backend.fp32_precision == "tf32")
    return bool(backend.allow_tf32)
