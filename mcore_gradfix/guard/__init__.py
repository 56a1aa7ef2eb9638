"""Catch wrong gradient sync inside a real job, with no reference run.

`hooks` and `report` import no framework. The rest is imported at the first guarded step.
"""

from .hooks import Guard
from .report import Finding, GuardError, GuardReport, Unjudged, Verdict

__all__ = ["Finding", "Guard", "GuardError", "GuardReport", "Unjudged", "Verdict"]
