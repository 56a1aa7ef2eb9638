"""Every model type and head of transformers that builds from a tiny config, under `Trainer`."""
