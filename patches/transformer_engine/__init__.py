"""Faults in Transformer Engine."""
