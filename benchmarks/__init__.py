"""Every figure in the docs. Each folder measures, saves JSON in `results/`, and shows it."""
