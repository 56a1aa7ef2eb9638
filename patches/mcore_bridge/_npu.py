"""mcore-bridge's LoRA has a branch for Ascend NPUs, written for MindSpeed's layers."""

from mcore_gradfix.patching import Unsupported, target

MODULE = "mcore_bridge.tuners.lora"


def no_npu() -> str | None:
    if (is_on_npu := target(MODULE, "is_torch_npu_available")) is None:
        raise Unsupported(f"{MODULE} no longer tells an NPU in the way that we know")
    return None if is_on_npu() else "there is no NPU"
