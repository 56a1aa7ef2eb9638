"""Faults in verl's Megatron engine."""

FRAMEWORK = "megatron"
