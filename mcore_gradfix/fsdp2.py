"""Sum gradients under torch's FSDP2, where it would average them. This module imports torch."""

from .frameworks.fsdp2.summing import SumReduction, reduce_sum

__all__ = ["SumReduction", "reduce_sum"]
