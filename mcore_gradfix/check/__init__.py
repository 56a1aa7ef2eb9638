"""Does a model get one rank's gradients on a layout? Answered on CPU ranks.

Importing this package imports no framework.
"""

from ..harness.layout import Layout
from .api import check_builder, check_command, check_deepspeed, check_model
from .errors import CheckError
from .report import Report

__all__ = [
    "CheckError",
    "Layout",
    "Report",
    "check_builder",
    "check_command",
    "check_deepspeed",
    "check_model",
]
