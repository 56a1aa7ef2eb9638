"""What the forward passes of a step show: the models, their samples and settings, and the dtype.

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
from ..patching import Context, Hook
from ..patching.declaration import service
from ..patching.installation import Installation
from . import settings
from .disturbance import Disturbance
from .file import DTYPES, SAMPLE_BUCKETS, UNNAMED
from .fingerprint import address_of, chunks, hashed

_NOT_A_SAMPLE = re.compile("mask|position|seq|len|idx|index|offset|label|target|num_|type|grid")
_INPUTS = ("input_ids", "pixel_values")
_TOKEN_MULTIPLIER, _TOKEN_SHIFT = 2654435761, 25  # Knuth's, and the top of 32 bits
_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class ForwardPasses:
    """`guarded` wraps what must not raise into the job."""

    def __init__(self, guarded: Callable[..., Callable[..., None]], disturbs: bool) -> None:
        self.dtypes: set[str] = set()
        self.randomness: dict[str, None] = {}
        self.balancing: dict[str, None] = {}
        self.count = 0
        """Of the passes that train."""
        self.disturbance = Disturbance() if disturbs else None
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._outermost: nn.Module | None = None
        self._random_state: Tensor | None = None
        self._counts: dict[tuple[str, torch.device], Tensor] = {}
        self._counted_passes = 0
        register = modules.register_module_forward_hook
        options = inspect.signature(register).parameters.keys() & {"with_kwargs", "always_call"}
        self._handles = [
            modules.register_module_forward_pre_hook(_in_eager_mode(guarded(self._before))),
            register(_in_eager_mode(guarded(self._after)), **dict.fromkeys(options, True)),
        ]
        # Compiled layers show no output, but the compiler enters their autocast as it traces them.
        hook = Hook("torch.amp.autocast_mode", "autocast.__enter__", self._on_autocast)
        self._installation = Installation(service("record", hooks=(hook,)))
        self._installation.turn_on()

    def close(self) -> None:
        self._installation.turn_off()
        for handle in self._handles:
            handle.remove()
            # torch leaves this entry behind, and torch.compile takes it for a hook.
            getattr(modules, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)

    @property
    def models(self) -> list[nn.Module]:
        """The outermost modules with parameters to train, in the order of their first call."""
        return [*self._models]

    @property
    def dtype(self) -> str:
        return max(self.dtypes, key=DTYPES.index, default=DTYPES[0])

    def take_samples(self) -> tuple[dict[str, list[int]], int]:
        """Since the last time: the counts for each kind of input, and the passes that had some."""
        counts, self._counts = self._counts, {}
        passes, self._counted_passes = self._counted_passes, 0
        found: dict[str, Tensor] = {}
        for (kind, _), on_device in counts.items():
            found[kind] = on_device.cpu() + found.get(kind, 0)
        return {kind: total.tolist() for kind, total in found.items()}, passes

    def note_dtype(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and tensor.dtype in _DTYPES:
            self.dtypes.add(_DTYPES[tensor.dtype])

    def _on_autocast(self, _: Context, wrapped: Any, autocast: Any) -> Any:
        own = vars(autocast)
        if own.get("_enabled") and own.get("fast_dtype") in _DTYPES and torch.is_grad_enabled():
            self.dtypes.add(_DTYPES[own["fast_dtype"]])
        return wrapped(autocast)

    def _before(self, module: nn.Module, _: Any) -> None:
        if self._outermost is None:
            self._outermost, self._random_state = module, None
            if module not in self._models and _is_training_pass(module):
                self._random_state = _random_state(module)
                self._read_settings(module)

    def _read_settings(self, model: nn.Module) -> None:
        self.randomness |= dict.fromkeys(settings.randomness(model))
        self.balancing |= dict.fromkeys(settings.balancing(model))
        for module in model.modules():  # compiled ones show no output
            for parameter in module.parameters(recurse=False):
                self.note_dtype(parameter)
                if _multiplies_in_tf32(module, parameter.device.type):
                    self.dtypes.add("tf32")

    def _after(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        """`rest` is the keyword arguments, if torch has them to give, and the output."""
        if is_outermost := module is self._outermost:
            self._outermost = None
        output = rest[-1][0] if type(rest[-1]) is tuple and rest[-1] else rest[-1]
        kwargs = rest[0] if len(rest) > 1 else {}
        self.note_dtype(output)
        if vars(module).get("fp8") is True:  # a layer of Transformer Engine's
            self.dtypes.add("fp8")
        elif isinstance(output, Tensor) and _multiplies_in_tf32(module, output.device.type):
            self.dtypes.add("tf32")
        if self.disturbance and self.disturbance.applies_to(
            module, (*args, *kwargs.values()), output
        ):
            self.disturbance.apply(output, self.dtype)
        if is_outermost and _is_training_pass(module):
            self._models[module] = None
            self.count += 1
            self._look_for_randomness(module)
            if isinstance(output, Mapping) and output.get("aux_loss") is not None:
                self.balancing["output_router_logits"] = None  # transformers' switch for that loss
            found = [*_samples(args, kwargs, is_first=module is next(iter(self._models)))]
            self._counted_passes += any(kind != "labels" for kind, _ in found)
            for kind, values in found:
                self._count(kind, local(values).detach().reshape(-1))

    def _look_for_randomness(self, model: nn.Module) -> None:
        if (before := self._random_state) is None or self.randomness:
            return
        after = _random_state(model)
        if after is not None and not before.equal(after) and not settings.draws_in_vain(model):
            self.randomness[UNNAMED] = None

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


def _random_state(model: nn.Module) -> Tensor | None:
    """Of its device's generator, which lives on the host."""
    device = next(model.parameters()).device
    if device.type == "cpu":
        return torch.get_rng_state()
    if device.type not in ("cuda", "npu"):
        return None
    backend = getattr(torch, device.type)
    is_capturing = getattr(backend, "is_current_stream_capturing", bool)()
    return None if is_capturing else backend.get_rng_state(device)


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
