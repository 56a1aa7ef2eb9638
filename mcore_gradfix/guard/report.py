"""What `guard_report()` returns, and what `guard="raise"` raises."""

import enum
from dataclasses import dataclass

from ..patching import GradfixError

_NAMES_SHOWN = 8


class Verdict(str, enum.Enum):
    COUNTED_TP_TIMES = "counted TP times"
    NEVER_REDUCED = "never reduced"
    DIVIDED_BY_TP = "divided by TP"
    SHARDS_MIXED = "shards reduced as replicas"
    UNDECLARED = "neither reduced nor tagged as a shard"
    REPLICAS_DIFFER = "replicas differ"
    NORM_OVERCOUNTS = "counted more than once in the gradient norm"
    NORM_UNDERCOUNTS = "left out of the gradient norm"
    MICRO_BATCHES = "micro-batches do not count once each"
    WRONG_NORM = "clipped by a wrong norm"
    ALIASED = "gradients share memory"
    RANKS_DIFFER = "ranks are set up differently"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    parameters: tuple[str, ...]
    """As the unwrapped model names them. Empty if the finding is about the whole job."""
    evidence: str
    remedy: str
    step: int
    """Counted from 1, at the model's first step under the guard."""
    stage: int | None = None
    """The pipeline stage, counting virtual ones. Each numbers its layers from 0."""

    def __str__(self) -> str:
        headline = f"{self.verdict}, at step {self.step}{_listed(self.parameters, self.stage)}"
        return f"{headline}\n  evidence: {self.evidence}\n  remedy: {self.remedy}"


@dataclass(frozen=True)
class Unjudged:
    why: str
    parameters: tuple[str, ...] = ()
    """Empty if it holds for the whole model."""
    stage: int | None = None
    is_idle: bool = False
    """The gradient has been zero in each of the first steps, as an idle expert's rightly is."""

    def __str__(self) -> str:
        return f"{self.why}{_listed(self.parameters, self.stage)}"


@dataclass(frozen=True)
class GuardReport:
    """It is the same on all the ranks of a model, if they are set up alike."""

    steps: tuple[int, ...] = ()
    """The steps that the guard has looked at. With none, no findings means nothing."""
    findings: tuple[Finding, ...] = ()
    unjudged: tuple[Unjudged, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether it has looked, has judged all that has a gradient, and has found nothing."""
        return bool(self.steps) and not self.findings and all(e.is_idle for e in self.unjudged)


class GuardError(GradfixError):
    """Raised on every rank under `guard="raise"`, before the optimizer changes a weight."""

    def __init__(self, findings: tuple[Finding, ...]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def _listed(names: tuple[str, ...], stage: int | None) -> str:
    if not names:
        return ""
    # A name is the user's text: a control character in it must not forge a line of the log.
    shown = [name if name.isprintable() else repr(name) for name in names[:_NAMES_SHOWN]]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"{'' if stage is None else f', on pipeline stage {stage}'}: {', '.join(shown)}{more}"
