"""Do two recorded runs compute the same gradients? It needs only the standard library.

`reading` opens a recording, and `tensors` puts each tensor together from its ranks' parts.
`matching` pairs the tensors of two runs, `judge` holds each pair against `tolerance`, and `api`
gathers the verdicts of each step into a `report`.
"""

from ..compare.errors import CannotJudge
from .api import diff
from .report import Report

__all__ = ["CannotJudge", "Report", "diff"]
