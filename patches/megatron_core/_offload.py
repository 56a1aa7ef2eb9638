"""Megatron's offloading optimizer steps copies of the weights, on the host or in fp32."""

from typing import Any


def offloading_optimizer_of(optimizer: Any) -> Any:
    """The `HybridDeviceOptimizer` within one of Megatron's, or `None`."""
    inner = vars(optimizer).get("optimizer")
    return inner if hasattr(inner, "param_to_inner_param") else None
