"""Faults in DeepSpeed."""
