"""Faults in megatron-core."""
