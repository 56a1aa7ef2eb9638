"""Two sets of gradients in, verdicts and diagnoses out. Nothing here knows a framework."""
