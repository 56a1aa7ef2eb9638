"""Run a script that was written for GPUs on the CPU stack, unchanged: `run --cpu`.

Nothing is imported until the script imports torch or a framework itself, so that what it sets
before that holds, and other Python programs that it starts pay nothing.
"""

import importlib
import sys
from types import ModuleType

from wrapt import register_post_import_hook

from . import deepspeed, stack

# These load GPU libraries before they import torch, or are refused if they come first.
_BEFORE_TORCH = ("transformer_engine", "megatron", "mcore_bridge", "deepspeed")


def install_when_needed() -> None:
    sys.meta_path.insert(0, _BeforeAFramework())
    register_post_import_hook(_after_torch, "torch")


class _BeforeAFramework:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _BEFORE_TORCH:
            importlib.import_module("torch")


def _after_torch(_: ModuleType) -> None:
    stack.install_what_is_there()
    from . import cuda_requests, device

    device.tell_the_script_too()
    cuda_requests.install()
    deepspeed.install()
