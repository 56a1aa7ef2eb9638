"""Run one case with its patch off and on. Its suite has to be loaded."""

import math
import re
import textwrap

from ..cpu import RankError
from ..harness.runs import Patches
from ..rigs.cases import Case, Crash
from ..rigs.runner import ALL_ON, all_but, run_case
from .results import CaseResult, Measured

_MAX_CAUSE = 300
NO_KERNEL = "No dot product attention backend is available"
"""The cases are in fp32, for which Transformer Engine has no kernel under CP."""


def tried(case: Case, tolerance: float) -> CaseResult:
    on = _measured(case, ALL_ON, tolerance)
    if on.crash and case.refused_with and re.search(case.refused_with, on.crash):
        return CaseResult(case, "not_run", why=on.crash, applies=False)
    if on.crash and _is_not_our_doing(case, on.crash, tolerance):
        return CaseResult(case, "not_run", why=on.crash)
    off = _measured(case, all_but(case.patch), tolerance)
    if on.ok:
        return CaseResult(case, "no_fault" if off.ok else "fixed", off, on)
    return CaseResult(case, "wrong", off, on)


def _is_not_our_doing(case: Case, crash: str, tolerance: float) -> bool:
    """The installed stack cannot run the case, and would not without any of the patches."""
    if NO_KERNEL in crash:
        return True
    if isinstance(case.wrong, Crash) and re.search(case.wrong.error, crash):
        return False
    return _measured(case, None, tolerance).crash == crash


def _measured(case: Case, patches: Patches, tolerance: float) -> Measured:
    try:
        run = run_case(case, patches)
        found, status = run.comparison, run.status[case.patch]
    except Exception as error:  # an untried release can raise anything, on a rank or before
        return Measured(False, crash=cause_of(error))
    every = {**found.grads, "loss": found.loss, "gradient norm": found.grad_norm}
    name = max(every, key=lambda each: (math.isnan(every[each].error), every[each].error))
    worst = every[name]
    is_right = worst.error <= tolerance
    return Measured(is_right, name, worst.error, worst.ratio, None, str(status.state), status.why)


def cause_of(error: Exception) -> str:
    words: object = f"{type(error).__name__}: {error}"
    if isinstance(error, RankError):
        words = error.raised or error.summary
    return textwrap.shorten(str(words), _MAX_CAUSE, placeholder=" ...")
