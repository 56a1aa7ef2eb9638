"""What a check found. These classes are the JSON schema too, so fields may only be added."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..compare.output import as_json
from ..compare.rows import Fix, Row
from ..harness.layout import Layout
from .unjudged import Unjudged

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Change:
    """A field of the config that was shrunk, or a flag of the command that was changed."""

    field: str
    real: Any
    tiny: Any


@dataclass(frozen=True)
class Crash:
    run: str
    message: str
    fixed_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Shares:
    """How often each micro-batch counts in one step that was applied. Each should count once."""

    run: str
    step: int
    micro_batches: tuple[float, ...]
    step_before: float | None
    """How often the gradient of the step before counts again. `None` in the first step."""


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    model_type: str | None
    layout: Layout
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    judged: str
    """The run that the verdict is about: "patched" or "unpatched"."""
    loss: Row
    grad_norm: Row
    gradients: tuple[Row, ...]
    against_transformers: tuple[Row, ...] = ()
    """The loss and the gradients of one rank, with transformers as the reference."""
    crash: Crash | None = None
    """Of the run that is not judged."""
    shrunk: tuple[Change, ...] = ()
    left_out: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    command: str | None = None
    """The command line, quoted for a shell, if the check was run from one."""
    real_layout: Layout | None = None
    """Of a training command. `layout` is the smaller one that ran."""
    changed: tuple[Change, ...] = ()
    """The flags of a command, or fields of a DeepSpeed config, that ran with other values."""
    shares: tuple[Shares, ...] = ()
    """Of a DeepSpeed config."""
    unjudged: tuple[Unjudged, ...] = ()
    ignored_settings: tuple[Fix, ...] = ()
    """Those that take effect only with a patch, and that no gradient here shows."""

    @property
    def rows(self) -> tuple[Row, ...]:
        return (self.loss, self.grad_norm, *self.gradients, *self.against_transformers)

    def wrong_rows(self, run: str) -> list[Row]:
        return [row for row in self.rows if (found := getattr(row, run)) and not found.ok]

    def outcome(self, run: str) -> str:
        if self.crash and self.crash.run == run:
            return "crashes"
        if self.wrong_rows(run):
            return "differs"
        return "ignores a setting" if run == "unpatched" and self.ignored_settings else "matches"

    @property
    def verdict(self) -> str:
        if self.outcome(self.judged) != "matches":
            return "differs"
        return "not_judged" if self.unjudged else "matches"

    @property
    def ok(self) -> bool:
        """Whether all of the job was judged, and the judged run matches."""
        return self.verdict == "matches"

    def __bool__(self) -> bool:
        return self.ok  # or `assert check_model(...)` could never fail

    def assert_ok(self) -> None:
        """Fail a test, with the whole report as the message."""
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> str:
        from .advice import harms, next_step

        content = dataclasses.asdict(self)
        content |= {"harms": [harm.kind for harm in harms(self)], "next_step": next_step(self)}
        if self.verdict == "not_judged":
            what = "; ".join(each.what for each in self.unjudged)
            content |= {"error": f"the check could not run {what}", "details": ""}
        return document(self.verdict, **content)

    def __str__(self) -> str:
        from .text import render

        return render(self)


def document(verdict: str, **content: Any) -> str:
    return as_json({"schema_version": SCHEMA_VERSION, "verdict": verdict, **content})
