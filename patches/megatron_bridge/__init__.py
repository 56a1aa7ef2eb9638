"""Faults in NVIDIA's Megatron-Bridge, on which verl and NeMo build."""

FRAMEWORK = "megatron"
