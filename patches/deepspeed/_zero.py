"""The accumulation boundary of a ZeRO optimizer: an attribute up to 0.19.4, and then a method."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Boundary:
    """Serves as either."""

    is_reached: bool

    def __bool__(self) -> bool:
        return self.is_reached

    __call__ = __bool__


def is_at_the_boundary(optimizer: Any) -> bool:
    found = optimizer.is_gradient_accumulation_boundary
    return bool(found() if callable(found) else found)
