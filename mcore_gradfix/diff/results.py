"""What a diff found. These classes are the JSON schema too, so fields may only be added."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..compare.rows import Measure
from .tolerance import Tolerance


@dataclass(frozen=True)
class RecordedRun:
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
class TableRow:
    """The gradient norm, or one parameter in all layers and experts."""

    name: str
    tensors: int
    worst: Measure
    patches: tuple[str, ...] = ()
    """Those that may mend it."""


@dataclass(frozen=True)
class OpenQuestion:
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
class DiffResults:
    """Ratios and errors are of B against A."""

    a: RecordedRun
    b: RecordedRun
    steps: int
    """How many were compared. If the runs differ, they do in the last, and in none before it."""
    first_step: int
    last_step: int
    """By the count of B's trainer."""
    tolerance: Tolerance
    has_noise_floor: bool
    gradients: tuple[TableRow, ...]
    grad_norm: TableRow | None
    """`None` unless both jobs computed one."""
    clipping: TableRow | None
    updates: tuple[TableRow, ...]
    """Those that rise above their weights' own rounding."""
    tensors: tuple[Measure, ...]
    """Each gradient that was judged, in the step where it is furthest off."""
    zero: tuple[str, ...]
    """Gradients that are zero in both runs, or nothing but rounding."""
    unjudged: tuple[OpenQuestion, ...]
    bounds: Bounds | None
    """They hold only if the runs match."""
    cause: str | None
    left_out: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def rows(self) -> tuple[TableRow, ...]:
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
