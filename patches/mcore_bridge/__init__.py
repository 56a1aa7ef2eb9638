"""Faults in mcore-bridge, the Megatron backend of ms-swift."""

FRAMEWORK = "megatron"
