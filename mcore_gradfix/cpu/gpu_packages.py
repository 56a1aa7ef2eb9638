"""Keep a training image's GPUs, and the packages that only run on them, out of this process."""

import importlib.metadata
import os
import re
import sys
from types import ModuleType
from typing import Any, NoReturn

from wrapt import register_post_import_hook

# The frameworks prefer these wherever they can be imported, and most load CUDA or compile.
# CuPy is not among them: einops would take its entry in `sys.modules` for an import.
# Nor is ModelOpt, which compiles only when it is used, and which Megatron's scripts import.
_MODULES = (
    *("amp_C", "apex", "fused_layer_norm_cuda", "scaled_masked_softmax_cuda"),
    *("scaled_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda"),
    *("flash_attn", "flash_attn_2_cuda", "flash_attn_3", "flash_attn_interface"),
    *("flashattn_hopper", "flash_mla", "flashinfer", "xformers"),
    *("causal_conv1d", "fla", "mamba_ssm"),
    *("deep_ep", "deep_gemm", "grouped_gemm", "hybrid_ep_cpp", "nixl", "nvshmem"),
    *("cudnn", "cutlass", "fast_hadamard_transform", "liger_kernel", "tilelang"),
    *("bitsandbytes", "nvidia_kitchen", "tensorrt_llm", "torch_memory_saver"),
    *("vllm", "sglang", "lmdeploy"),
)
# Transformer Engine asks for these by version, and then imports them unguarded.
_DISTRIBUTIONS = ("flash-attn", "flash-attn-3", "flash-attn-4", "flashattn-hopper")


def hide() -> None:
    """It comes before torch is imported, if it can: the driver reads its variable only once."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        raise RuntimeError("the CPU stack must be installed before CUDA is used")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    modules: dict[str, Any] = sys.modules
    for name in _MODULES:
        modules.setdefault(name, None)  # importing it then fails, as if it were not installed
    _hide_distributions()
    register_post_import_hook(_refuse_launches, "triton")


def _hide_distributions() -> None:
    from_name = importlib.metadata.Distribution.from_name

    def from_visible_name(name: str) -> importlib.metadata.Distribution:
        if re.sub(r"[_.]", "-", name.lower()) in _DISTRIBUTIONS:
            raise importlib.metadata.PackageNotFoundError(name)
        return from_name(name)

    importlib.metadata.Distribution.from_name = staticmethod(from_visible_name)  # type: ignore[method-assign]


def _refuse_launches(triton: ModuleType) -> None:
    """The frameworks cannot be imported without Triton, but a launch would compile and cache."""

    def launch(kernel: Any, grid: Any) -> NoReturn:
        while hasattr(kernel, "fn"):  # through the autotuner, to the Python function
            kernel = kernel.fn
        name = f"{kernel.__module__}.{kernel.__name__}"
        raise NotImplementedError(f"the CPU stack has no kernel for Triton's {name}")

    triton.runtime.KernelInterface.__getitem__ = launch
