"""Faults in Transformer Engine."""

FRAMEWORK = "megatron"
