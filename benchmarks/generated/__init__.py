"""Seeded jobs whose ranks and steps get unlike batches, as in real training."""
