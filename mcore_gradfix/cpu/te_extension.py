"""`transformer_engine_torch`, Transformer Engine's compiled module, made of our CPU kernels.

Every public function of the modules of kernels below becomes one of its functions.
"""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from wrapt import register_post_import_hook

from . import te_release
from .kernels import activation, gemm, multi_tensor, norm, packed, rope

_NAME = "transformer_engine_torch"


def install() -> None:
    if importlib.util.find_spec("transformer_engine") is None:
        return
    te_release.refuse_if_too_old()
    os.environ.update(
        NVTE_PROJECT_BUILDING="1",  # skips the CUDA libraries
        NVTE_RELEASE_BUILD="0",
        NVTE_MASKED_SOFTMAX_FUSION="0",
        NVTE_ALLOW_NONDETERMINISTIC_ALGO="0",
    )
    sys.modules[_NAME] = _build_extension()
    register_post_import_hook(_skip_compiled_extension, "transformer_engine.common")
    register_post_import_hook(_refuse_fused_permutation, "transformer_engine.pytorch.permutation")


def _skip_compiled_extension(common: ModuleType) -> None:
    def load_framework_extension(framework: str) -> None:
        if framework != "torch":
            raise ImportError(f"the CPU stack has no Transformer Engine kernels for {framework}")

    vars(common).update(load_framework_extension=load_framework_extension)


def _refuse_fused_permutation(permutation: ModuleType) -> None:
    """Its custom operators run outside the emulated device, and would blame the tensors."""
    for name in ("moe_permute", "moe_permute_with_probs", "moe_permute_and_pad_with_probs"):
        setattr(permutation, name, _missing_kernel(f"{name}: turn moe_permute_fusion off"))


def _build_extension() -> ModuleType:
    extension = ModuleType(_NAME)
    for kernels in (activation, gemm, norm, multi_tensor, packed, rope):
        for name, kernel in inspect.getmembers(kernels, inspect.isfunction):
            if kernel.__module__ == kernels.__name__ and not name.startswith("_"):
                setattr(extension, name, te_release.checking_arguments(kernel))

    def get_fused_attn_backend(*args: Any) -> Any:
        backend = extension.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen
        # Newer releases pass one object, and also expect a reason for refusing it.
        return (backend, "") if len(args) == 1 else backend

    vars(extension).update(
        DType=_Declared("DType", (int,), {}),
        get_cudnn_version=lambda: 91800,  # the first with attention sinks on packed batches
        get_cublasLt_version=lambda: 120000,
        get_num_cublas_streams=lambda: 1,
        get_fused_attn_backend=get_fused_attn_backend,
    )

    def not_supplied(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        made = _Declared(name, (), {}) if name[0].isupper() else _missing_kernel(f"{_NAME}.{name}")
        setattr(extension, name, made)
        return made

    vars(extension).update(__getattr__=not_supplied)
    return extension


def _missing_kernel(name: str) -> Callable[..., NoReturn]:
    def kernel(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the CPU stack has no kernel {name}")

    return kernel


class _Declared(type):
    """A C++ class or enum that the Python side names at import. Members are numbered on demand."""

    @property
    def __members__(cls) -> dict[str, int]:
        """Transformer Engine compares these with its own, right after naming each."""
        return {name: number for name, number in vars(cls).items() if not name.startswith("_")}

    def __getattr__(cls, member: str) -> int:
        if member.startswith("_"):
            raise AttributeError(member)
        number = len(cls.__members__)
        setattr(cls, member, cls(number) if issubclass(cls, int) else number)
        return cls.__members__[member]
