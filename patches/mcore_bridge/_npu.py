"""mcore-bridge's LoRA has a branch for Ascend NPUs, written for MindSpeed's layers."""

from mcore_gradfix.patching import Unsupported, fixed, target

MODULE = "mcore_bridge.tuners.lora"
NO_NPU = fixed("there is no NPU")


def has_npu() -> bool:
    if (is_on_npu := target(MODULE, "is_torch_npu_available")) is None:
        raise Unsupported(f"{MODULE} no longer tells an NPU in the way that we know")
    return bool(is_on_npu())
