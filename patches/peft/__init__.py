"""Faults in PEFT."""

FRAMEWORK = "megatron"
