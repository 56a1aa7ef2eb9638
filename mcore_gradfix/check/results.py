"""What a check found. These classes are the JSON schema too, so fields may only be added."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..compare.rows import Fix, Row
from ..harness.layout import Layout

RECORD = (
    "record the job on one rank and on its layout, and compare the two: "
    "mcore-gradfix record A --noise-floor -- COMMAND && mcore-gradfix record B -- COMMAND && "
    "mcore-gradfix diff A B"
)
BY_DESIGN = "depends on the layout by design, unless you pass"
"""How a diagnosis begins that ends in a flag."""
IN_FP32 = "check it in fp32 too, with the same command but without --bf16"


@dataclass(frozen=True)
class UnjudgedSetting:
    what: str
    how_to_settle: str = RECORD


@dataclass(frozen=True)
class Change:
    """A field of the config that was shrunk, or a flag of the command that was changed."""

    field: str
    real: Any
    tiny: Any


@dataclass(frozen=True)
class CrashedRun:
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


@dataclass(frozen=True)
class Wording:
    """How the text speaks of a trainer's job. It is not in the JSON."""

    how: str
    """Follows the layout, as in "LoRA, packed, fp32"."""
    job: str | None = None
    before_a_change: str = "--"
    config: str = "the model's config"
    """What a bug report has to include."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a trainer says of the job that it runs."""

    model: str
    model_type: str | None
    layout: Layout
    settings: Mapping[str, Any]
    wording: Wording
    against_transformers: tuple[Row, ...] = ()
    """The loss and the gradients of one rank, with transformers as the reference."""
    shrunk: tuple[Change, ...] = ()
    left_out: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    real_layout: Layout | None = None
    """Of a training command. `layout` is the smaller one that ran."""
    changed: tuple[Change, ...] = ()
    """The flags of a command, or fields of a DeepSpeed config, that ran with other values."""
    shares: tuple[Shares, ...] = ()
    unjudged: tuple[UnjudgedSetting, ...] = ()
    own_layers: Mapping[str, str] = field(default_factory=dict)
    """For each parameter that is in a layer of the user's own: its class, file and line."""


@dataclass(frozen=True, kw_only=True)
class Results(Description):
    versions: Mapping[str, str]
    judged: str
    """The run that the verdict is about: "patched" or "unpatched"."""
    loss: Row
    grad_norm: Row
    gradients: tuple[Row, ...]
    updates: tuple[Row, ...] = ()
    """What the job's own optimizer does to the weights, where the check runs it."""
    crash: CrashedRun | None = None
    """Of the run that is not judged."""
    command: str | None = None
    """The command line, quoted for a shell, if the check was run from one."""
    ignored_settings: tuple[Fix, ...] = ()
    """Those that take effect only with a patch, and that no gradient here shows."""

    @property
    def rows(self) -> tuple[Row, ...]:
        of_the_step = (self.loss, self.grad_norm, *self.gradients, *self.updates)
        return (*of_the_step, *self.against_transformers)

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
