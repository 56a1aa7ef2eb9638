"""Do two recorded runs compute the same gradients and updates? It needs only the standard library.

`reading` opens a recording, and `tensors` puts each tensor together from its ranks' parts.
`matching` pairs the tensors of two runs, and `gaps` measures each pair, in each of their `steps`.
`judge` holds the gradients against `tolerance`, and `updates` does so for what follows them.
`comparison` gathers their rulings into `results`, and a `report` shows those.
"""

from ..compare.errors import CannotJudge
from .api import diff
from .report import Report

__all__ = ["CannotJudge", "Report", "diff"]
