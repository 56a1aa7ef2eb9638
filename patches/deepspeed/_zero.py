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


def bucketed(optimizer: Any, comm_dtype: Any = None) -> Any:
    """Under ZeRO-1 and ZeRO-2, what awaits reduction: each entry from its group to its number."""
    if "ipg_buckets" not in optimizer.__dict__:
        return optimizer.params_in_ipg_bucket
    buckets = optimizer.ipg_buckets  # one for each dtype, from 0.17.2
    if comm_dtype is not None:
        return buckets[comm_dtype].params
    return [entry for each in buckets.values() for entry in each.params]


def give_zeros_if_unused(optimizer: Any, parameter: Any) -> None:
    """So that what a rank reduces does not depend on its batches. ZeRO steps with zeros anyway."""
    if optimizer.get_param_gradient_attribute(parameter) is None:
        name = "grad_accum" if optimizer.use_grad_accum_attribute else "grad"
        dtype = optimizer.gradient_accumulation_dtype if name == "grad_accum" else parameter.dtype
        setattr(parameter, name, parameter.new_zeros(parameter.shape, dtype=dtype))
