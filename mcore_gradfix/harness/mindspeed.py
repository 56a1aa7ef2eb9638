"""Set MindSpeed up for a job on an NPU, as ms-swift does."""

import importlib
from collections.abc import Mapping
from typing import Any

from ..patching.introspection import module_exists

_ADAPTOR, _OF_MS_SWIFT = "mindspeed.megatron_adaptor", "swift.model.npu_patcher"


def load() -> None:
    """Before Megatron is imported. It supplies Transformer Engine, and maps CUDA to the NPU."""
    importlib.import_module(_ADAPTOR)


def repatch(settings: Mapping[str, Any]) -> None:
    """Its import knows no job, so it chooses its features again once the settings are known."""
    given = {**settings, "use_flash_attn": True}
    of_swift = vars(importlib.import_module(_OF_MS_SWIFT)) if module_exists(_OF_MS_SWIFT) else {}
    if "apply_mindspeed_patches" in of_swift:
        of_swift["apply_mindspeed_patches"](given)
        return
    if "patch_mindspeed_te_cp_implementation" in of_swift:
        of_swift["patch_mindspeed_te_cp_implementation"](given)
    importlib.import_module(_ADAPTOR).repatch(given)
