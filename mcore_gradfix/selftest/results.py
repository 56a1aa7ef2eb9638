"""What became of a case. Reading this imports no framework."""

from dataclasses import dataclass
from typing import Literal

from ..rigs.cases import Case

CaseVerdict = Literal["fixed", "no_fault", "wrong", "not_run"]


@dataclass(frozen=True)
class Measured:
    """One run: of its gradients, its loss and its norm, the furthest from the reference."""

    ok: bool
    worst: str | None = None
    error: float | None = None
    ratio: float | None = None
    crash: str | None = None
    state: str | None = None
    why: str | None = None
    """These two are the patch's `status()` after the step."""


@dataclass(frozen=True)
class CaseResult:
    case: Case
    verdict: CaseVerdict
    off: Measured | None = None
    on: Measured | None = None
    why: str | None = None
    """It did not run."""
    applies: bool = True
    """False if the installed release lacks the feature, so that no job on it can have the fault."""
    device: str = "cpu"
    """Where it ran."""
