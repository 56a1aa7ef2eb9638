"""The fields of a row of the catalogue. Reading this imports no framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..harness.layout import Layout
from .suites import Suite


class Rig:
    """A function in `rigs`, as `module.name`, with its arguments.

    It takes a layout and the patches before those, and returns a harness `Run`.
    """

    def __init__(self, suite: Suite, function: str, /, **arguments: Any) -> None:
        self.suite, self.function, self.arguments = suite, function, arguments


class WholeModel(Rig):
    """One whose function returns a harness `Job`. The reference is that job on one rank."""


class Gradients:
    """Exactly those that match these patterns are off, each by `factor` if there is one.

    The pattern "loss" stands for the loss. The norm follows from the gradients, and is not judged.
    """

    def __init__(self, *patterns: str, factor: float | None = None) -> None:
        self.patterns, self.factor = patterns, factor


class Values(Gradients):
    """The rig gives other tensors in their place, and these are wrong."""

    def __init__(self, what: str, *patterns: str) -> None:
        super().__init__(*patterns or ("*",))
        self.what = what


class Norm:
    """Every gradient is right, but their norm is off."""


@dataclass(frozen=True)
class Crash:
    error: str
    """A regular expression that is found in the error's type and message."""

    @property
    def asks_for_an_upgrade(self) -> bool:
        """A patch stops the job so, on a release that is wrong at its root."""
        return self.error.startswith("Upgrade to")


@dataclass(frozen=True, eq=False)
class Case:
    patch: str
    title: str
    rig: Rig
    layout: Layout
    wrong: Gradients | Norm | Crash
    """On its faulty stack, with this patch off and all others on."""
    variant: str = ""
    """Tells a patch's further rows from its first, on which its contract is tested."""
    faulty_on: str | None = None
    """A stack that has the fault, if the suite's base does not."""
    fixed_on: str | None = None
    """A stack that has the fix."""
    backport: Callable[[], None] | None = None
    """Without such a stack, this puts a fix into the faulty one, in another way than the patch
    does. A patch's first row needs one or the other."""
    state_with_the_fix: str = "active"
    reads: tuple[tuple[str, str], ...] = ()
    """What the patch looks at without wrapping it, as `(module, attribute)`."""
    prepare: Callable[[], None] | None = None
    """Whatever else the fault needs of each rank, but not of the reference."""
    reference_needs_patch: bool = False
    """One rank has the fault too."""
    refused_with: str | None = None
    """As `Crash.error`, of the releases that cannot run the case, whatever the patch."""
    grows: bool = False
    """The benchmark runs it at each of `TP_SIZES` too."""

    @property
    def name(self) -> str:
        """Of its tests, and of its figures in the benchmark's JSON."""
        return f"{self.patch}_{self.variant}" if self.variant else self.patch

    @property
    def suite(self) -> Suite:
        return self.rig.suite

    @property
    def faulty_stack(self) -> str:
        return self.faulty_on or self.suite.base
