"""Faults in DeepSpeed."""

FRAMEWORK = "deepspeed"
