"""Released names, which live in `harness.batches`."""

from ..harness.batches import Batch, Batches

__all__ = ["Batch", "Batches"]
