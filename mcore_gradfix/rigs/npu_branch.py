"""Choose which branch of mcore-bridge's LoRA runs, whatever the device."""


def take_npu_branch(taken: bool = True) -> None:
    """Call it in a rank: it holds for the rest of the process."""
    from mcore_bridge.tuners import lora, patcher

    lora.is_torch_npu_available = patcher.is_torch_npu_available = lambda: taken
