"""Faults in XTuner. Its tags all report one version, so they are found by feature."""

FRAMEWORK = None
