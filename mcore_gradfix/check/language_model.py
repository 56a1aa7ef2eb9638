"""Released names, which live in `harness.language_model`."""

from ..harness.language_model import language_model_job

__all__ = ["language_model_job"]
