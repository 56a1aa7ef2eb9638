"""What a diff found. These classes are the JSON schema too, so fields may only be added."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..compare.output import as_json
from ..compare.rows import Measure
from .tolerance import Tolerance

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Run:
    folder: str
    framework: str
    ranks: int
    layout: Mapping[str, int]
    modes: tuple[str, ...]
    versions: Mapping[str, str]
    patches: tuple[str, ...]
    """Those in force."""
    acted: tuple[str, ...]
    """Those of them that changed something."""


@dataclass(frozen=True)
class Row:
    """The gradient norm, or one parameter in all layers and experts."""

    name: str
    tensors: int
    worst: Measure
    patches: tuple[str, ...] = ()
    """Those that may mend it."""


@dataclass(frozen=True)
class Unjudged:
    why: str
    tensors: tuple[str, ...]
    """Empty if it is about the runs as a whole."""
    how_to_settle: str


@dataclass(frozen=True)
class Bounds:
    """The smallest faults that would not have matched. A factor's reciprocal is ruled out too."""

    whole_loss: float
    one_kind: float
    """A factor on one parameter in all layers and experts."""
    typical_tensor: tuple[float, float]
    tensors: Mapping[str, tuple[float, float]]
    """For each gradient by itself, a factor and an error."""
    whole_update: float | None


@dataclass(frozen=True, kw_only=True)
class Report:
    """Ratios and errors are of B against A."""

    a: Run
    b: Run
    steps: int
    """How many were compared. If the runs differ, they do in the last, and in none before it."""
    first_step: int
    last_step: int
    """By the count of B's trainer."""
    tolerance: Tolerance
    has_noise_floor: bool
    gradients: tuple[Row, ...]
    grad_norm: Row | None
    """`None` unless both jobs computed one."""
    clipping: Row | None
    updates: tuple[Row, ...]
    """Those that rise above their weights' own rounding."""
    tensors: tuple[Measure, ...]
    """Each gradient that was judged, in the step where it is furthest off."""
    zero: tuple[str, ...]
    """Gradients that are zero in both runs, or nothing but rounding."""
    unjudged: tuple[Unjudged, ...]
    bounds: Bounds | None
    """They hold only if the runs match."""
    cause: str | None
    left_out: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def rows(self) -> tuple[Row, ...]:
        return (*self.gradients, *self.updates, *filter(None, [self.clipping, self.grad_norm]))

    @property
    def verdict(self) -> str:
        if not all(row.worst.ok for row in self.rows):
            return "differs"
        return "not_judged" if self.unjudged else "matches"

    @property
    def ok(self) -> bool:
        """Whether all that the runs train was judged, and matches."""
        return self.verdict == "matches"

    def __bool__(self) -> bool:
        return self.ok  # or `assert diff(...)` could never fail

    def to_json(self) -> str:
        from .text import next_step

        content = dataclasses.asdict(self) | {"next_step": next_step(self)}
        if self.verdict == "not_judged":
            content["error"] = "; ".join(each.why for each in self.unjudged)
        return document(self.verdict, **content)

    def __str__(self) -> str:
        from .text import render

        return render(self)


def document(verdict: str, **content: Any) -> str:
    return as_json({"schema_version": SCHEMA_VERSION, "verdict": verdict, **content})
