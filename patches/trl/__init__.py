"""Faults in TRL's trainers."""

FRAMEWORK = "transformers"
