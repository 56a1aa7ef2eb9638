"""Steer Transformer Engine's attention to the CPU kernel where its unfused one cannot serve.

Packed and context-parallel batches take the fused path. cuDNN's kernel refuses fp32, and restricts
dropout and determinism. Ours has no such limits, so those checks are bypassed, and the tensors keep
their real dtype. Transformer Engine's other limits hold, by `cp_comm_type`:

- `p2p` takes packed batches, but no sliding window or attention sinks.
- `all_gather` takes a sliding window, and is tested with packed batches from 2.19.
- `a2a` takes a sliding window, and sinks from 2.8. It is tested with packed batches from 2.10, and
  with sinks on those from 2.12.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook

from .kernels import attention, refuse

_BINDINGS = "transformer_engine.pytorch.cpp_extensions.fused_attn"
_SELECTION = "transformer_engine.pytorch.attention.dot_product_attention.utils"


def install() -> None:
    register_post_import_hook(_supply_kernels, _BINDINGS)
    register_post_import_hook(_steer_selection, _SELECTION)


def _supply_kernels(bindings: ModuleType) -> None:
    for kernel in (attention.fused_attn_fwd, attention.fused_attn_bwd):
        setattr(bindings, kernel.__name__, _bound_like(getattr(bindings, kernel.__name__), kernel))


def _bound_like(binding: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Most releases change the order of the C++ arguments, but the binding's names stay."""
    signature = inspect.signature(binding)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = {name: v for name, v in bound.arguments.items() if name not in attention.TUNING}
        known = {name: given.pop(name) for name in attention.ARGUMENTS & given.keys()}
        refuse(kernel.__name__, **given)
        return kernel(**known)

    return call


def _steer_selection(selection: ModuleType) -> None:
    select = selection.get_attention_backend

    def get_attention_backend(attention_params: Any) -> Any:
        fused = attention_params.context_parallel or attention_params.qkv_layout.startswith("t")
        if fused:  # the limits of cuDNN's kernel that ours does not have
            attention_params = dataclasses.replace(
                attention_params,
                qkv_dtype=torch.bfloat16,
                deterministic=False,
                attention_dropout=0.0,
            )
        # Megatron's `attention_backend` sets these, to choose among kernels that are not here.
        backends = {"FLASH": False, "FUSED": fused, "UNFUSED": not fused}
        chosen = {f"NVTE_{name}_ATTN": str(int(on)) for name, on in backends.items()}
        with _environment(chosen):
            return select(attention_params)

    vars(selection).update(get_attention_backend=get_attention_backend)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
