"""Apply, step and compare: for a step of any framework, against one rank or a closed form."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import PatchStatus, apply, revert, status
from ..compare.comparison import Comparison, compare
from ..compare.difference import Difference
from ..compare.step import Step
from ..patches import discover
from ..patching.introspection import module_exists
from ..patching.variables import forget_variables
from . import accelerator

T = TypeVar("T")

Patches = Mapping[str, Any] | Callable[[], object] | None
"""The arguments of `apply()`, or a function to call in its place. `None` is an unpatched run."""


@functools.cache
def _import_patches() -> None:
    """And look for their modules on the disk."""
    for patch in discover():
        for module in patch.required_modules:
            module_exists(module)


def run_patched(work: Callable[[], T], world_size: int, patches: Patches, **limits: Any) -> list[T]:
    """`run_ranks`, with exactly these patches on each rank."""

    def on_rank() -> T:
        forget_variables()
        if callable(patches):
            patches()
        else:
            revert()  # the caller may have applied them, as MCORE_GRADFIX=1 does
            if patches is not None:
                apply(**patches)
        return work()

    _import_patches()  # once here, not once in each rank
    return accelerator.launch(on_rank, world_size, **limits)


@dataclass(frozen=True)
class Run:
    steps: Sequence[Step]
    statuses: Sequence[Mapping[str, PatchStatus]]
    """Of each rank, after the step."""
    reference: Step

    @property
    def status(self) -> Mapping[str, PatchStatus]:
        return self.statuses[0]

    @functools.cached_property
    def comparison(self) -> Comparison:
        return compare(self.steps, self.reference)

    @property
    def wrong(self) -> dict[str, Difference]:
        """What is off on any rank: gradients by name, and the loss. The norm is not among them."""
        loss = self.comparison.loss
        return self.comparison.wrong_grads | ({"loss": loss} if loss.is_off else {})

    def is_identical_to(self, other: "Run", norm: bool = False) -> bool:
        """The gradient norm has faults and a patch of its own, so it counts only if asked for."""
        return all(
            ours.loss == theirs.loss
            and (ours.grad_norm == theirs.grad_norm or not norm)
            and all(grad.equal(theirs.grads[name]) for name, grad in ours.grads.items())
            for ours, theirs in zip(self.steps, other.steps, strict=True)
        )


def run_step(
    step: Callable[[], Step], world_size: int, reference: Step, patches: Patches, **limits: Any
) -> Run:
    ranks = run_patched(lambda: (step(), status()), world_size, patches, **limits)
    return Run([found for found, _ in ranks], [each for _, each in ranks], reference)
