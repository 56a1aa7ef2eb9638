"""What differs between releases of the ZeRO optimizers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Boundary:
    """The accumulation boundary is an attribute up to 0.19.4, and then a method. This is both."""

    is_reached: bool

    def __bool__(self) -> bool:
        return self.is_reached

    __call__ = __bool__


def is_at_the_boundary(optimizer: Any) -> bool:
    found = optimizer.is_gradient_accumulation_boundary
    return bool(found() if callable(found) else found)


def sums_in_a_buffer(optimizer: Any, group: int) -> bool:
    """From 0.19.8, ZeRO-1 and ZeRO-2 keep an fp32 sum in a buffer on the device."""
    has_one = getattr(optimizer, "_use_compact_grad_partition_buffer", None)
    return bool(has_one and has_one(group))
