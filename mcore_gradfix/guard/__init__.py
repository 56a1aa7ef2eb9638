"""Catch wrong gradient sync inside a real job, with no reference run.

`hooks` gives each model a `ModelMonitor`, which runs a `StepCheck` on some of its steps. That
samples the parameters and hands them to the `checks`. They pick from `diagnoses`, and `findings`
merges what all ranks observed into the `report`. That is for Megatron. The model of a framework
with a `DataParallel` record has an `EngineMonitor` and an `EngineCheck` in their places.

Whatever imports torch or NumPy is imported at the first guarded step.
"""

from .hooks import Guard
from .report import Finding, GuardError, GuardReport, Unjudged, Verdict

__all__ = ["Finding", "Guard", "GuardError", "GuardReport", "Unjudged", "Verdict"]
