"""What a diff found. These classes are the JSON schema too, so fields may only be added."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..compare.output import as_json
from ..compare.rows import Measure
from .tolerance import Tolerance

SCHEMA_VERSION = 1
_NAMES_SHOWN = 4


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


@dataclass(frozen=True, kw_only=True)
class Report:
    """Ratios and errors are of B against A."""

    a: Run
    b: Run
    steps: int
    """How many were compared. If the runs differ, they do in the last, and in none before it."""
    tolerance: Tolerance
    gradients: tuple[Row, ...]
    grad_norm: Row | None
    """`None` unless both jobs computed one."""
    tensors: tuple[Measure, ...]
    """Each one that was judged."""
    unjudged: tuple[Unjudged, ...]
    cause: str | None
    left_out: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def rows(self) -> tuple[Row, ...]:
        return (*self.gradients, *filter(None, [self.grad_norm]))

    @property
    def ok(self) -> bool:
        return all(row.worst.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok  # or `assert diff(...)` could never fail

    def to_json(self) -> str:
        return document("matches" if self.ok else "differs", **dataclasses.asdict(self))

    def __str__(self) -> str:
        from .text import render

        return render(self)


def document(verdict: str, **content: Any) -> str:
    return as_json({"schema_version": SCHEMA_VERSION, "verdict": verdict, **content})


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
