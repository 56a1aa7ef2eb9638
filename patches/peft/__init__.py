"""Faults in PEFT."""
