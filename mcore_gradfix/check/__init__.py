"""Does a model get one rank's gradients on a layout? Answered on CPU ranks.

Importing this package imports no framework. Its private modules do, so before using one of those
call `cpu.preload(*STACK)`.
"""

from .api import MEGATRON as MEGATRON
from .api import STACK as STACK
from .api import check_builder, check_model
from .errors import CheckError
from .layout import Layout
from .report import Report

__all__ = ["CheckError", "Layout", "Report", "check_builder", "check_model"]
