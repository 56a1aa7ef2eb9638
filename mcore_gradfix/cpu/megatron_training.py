"""Let a script on `megatron.training` start without a compiler."""

import functools
import sys
from types import ModuleType

from wrapt import register_post_import_hook

from ..patching.introspection import module_exists
from .kernels import dataset_index

_HELPERS = "megatron.core.datasets.helpers_cpp"


@functools.cache
def install() -> None:
    register_post_import_hook(_without_make, "megatron.core.datasets.utils")
    register_post_import_hook(_without_nvcc, "megatron.legacy.fused_kernels")


def _without_make(utils: ModuleType) -> None:
    vars(utils)["compile_helpers"] = lambda: None
    if not module_exists(_HELPERS):
        sys.modules[_HELPERS] = dataset_index


def _without_nvcc(fused_kernels: ModuleType) -> None:
    vars(fused_kernels)["load"] = lambda args: None  # it only asks for nvcc's version
