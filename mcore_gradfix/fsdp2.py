"""Released names, which live in `frameworks.fsdp2`. This module imports torch."""

from .frameworks.fsdp2.summing import SumReduction, reduce_sum

__all__ = ["SumReduction", "reduce_sum"]
