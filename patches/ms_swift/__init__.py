"""Faults in ms-swift's own Megatron trainers."""

FRAMEWORK = "megatron"
