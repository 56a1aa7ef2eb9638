"""What the patches, `check` and the guard cost. `python -m benchmarks.cost` runs them all."""
