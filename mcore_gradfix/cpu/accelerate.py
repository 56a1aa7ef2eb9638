"""Have accelerate take CPU ranks for GPUs. It would otherwise take each for a job of its own."""

import functools
import os
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook


@functools.cache
def install() -> None:
    register_post_import_hook(_take_ranks_for_gpus, "accelerate.state")
    for module in ("transformers.utils", "transformers.training_args"):
        register_post_import_hook(_allow_bf16, module)


def _allow_bf16(module: ModuleType) -> None:
    vars(module).update(is_torch_bf16_gpu_available=lambda: True)


def _take_ranks_for_gpus(state: ModuleType) -> None:
    prepare_backend = state.PartialState._prepare_backend

    def on_gloo(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        if cpu or int(os.environ.get("LOCAL_RANK", -1)) == -1:
            return prepare_backend(self, cpu, *args, **kwargs)
        return "gloo", state.DistributedType.MULTI_GPU

    def set_device(self: Any) -> None:
        self.device = torch.device("cpu")

    state.PartialState._prepare_backend = on_gloo
    state.PartialState.set_device = set_device
