"""Tiny models, and the harnesses that run them, for the tests and the benchmarks alike."""
