"""Faults in transformers: its `Trainer`, and the ways in which it shards a model."""

FRAMEWORK = "transformers"
OLDEST = "4.57.0"
