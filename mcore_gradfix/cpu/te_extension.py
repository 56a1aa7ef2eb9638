"""`transformer_engine_torch`, Transformer Engine's compiled module, made of our CPU kernels."""

import enum
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from wrapt import register_post_import_hook

from .kernels import gemm, multi_tensor, norm, packed

_NAME = "transformer_engine_torch"

# Transformer Engine compares these names with its own at import.
DType = enum.IntEnum(
    "DType",
    "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1",
    start=0,
)


def install() -> None:
    if importlib.util.find_spec("transformer_engine") is None:
        raise ModuleNotFoundError(name="transformer_engine")
    os.environ.update(
        NVTE_PROJECT_BUILDING="1",  # skips the CUDA libraries
        NVTE_MASKED_SOFTMAX_FUSION="0",
        NVTE_ALLOW_NONDETERMINISTIC_ALGO="0",
    )
    sys.modules[_NAME] = _build_extension()
    register_post_import_hook(_skip_compiled_extension, "transformer_engine.common")


def _skip_compiled_extension(common: ModuleType) -> None:
    def load_framework_extension(framework: str) -> None:
        if framework != "torch":
            raise ImportError(f"the CPU stack has no Transformer Engine kernels for {framework}")

    vars(common).update(load_framework_extension=load_framework_extension)


def _build_extension() -> ModuleType:
    extension = ModuleType(_NAME)
    for kernels in (gemm, norm, multi_tensor, packed):
        vars(extension).update({name: getattr(kernels, name) for name in kernels.__all__})
    vars(extension).update(
        DType=DType,
        get_cudnn_version=lambda: 91800,  # the first with attention sinks on packed batches
        get_cublasLt_version=lambda: 120000,
        get_num_cublas_streams=lambda: 1,
        get_fused_attn_backend=lambda *args: (
            extension.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen
        ),
    )

    def not_supplied(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        made = _Declared(name, (), {}) if name[0].isupper() else _missing_kernel(name)
        setattr(extension, name, made)
        return made

    vars(extension).update(__getattr__=not_supplied)
    return extension


def _missing_kernel(name: str) -> Callable[..., NoReturn]:
    def kernel(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the CPU stack has no kernel {_NAME}.{name}")

    return kernel


class _Declared(type):
    """A C++ class or enum that the Python side names at import. Members are numbered on demand."""

    def __getattr__(cls, member: str) -> int:
        if member.startswith("_"):
            raise AttributeError(member)
        number = sum(not name.startswith("_") for name in vars(cls))
        setattr(cls, member, number)
        return number
