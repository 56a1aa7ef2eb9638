"""Faults in verl's Megatron engine."""
