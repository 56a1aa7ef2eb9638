"""The runs that a job's optimizer takes: on one rank, on the layout, and again after a resume."""

import abc
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ... import PatchStatus, status
from ...cpu import RankError
from ...harness import accelerator
from ...harness.limits import bounded
from ...harness.runs import Patches, run_patched
from ..runs import cause_of, import_for_later_ranks
from .trajectory import Leg, Trajectory

_TOLERANCE = 1e-3
"""Muon's iteration multiplies the rounding in a matrix's smallest directions by up to 1,000."""


class Taken(NamedTuple):
    ranks: Sequence[Trajectory]
    statuses: Sequence[Mapping[str, PatchStatus]]
    resumed: Sequence[Trajectory] | str | None
    """Or why that failed. `None` if the job keeps no state to resume from."""


class UpdateRuns(abc.ABC):
    """`limits` are for `run_patched`."""

    @property
    def tolerance(self) -> float:
        return max(_TOLERANCE, accelerator.tolerance(accelerator.in_use()))

    @abc.abstractmethod
    def reference(self, patches: Patches, **limits: Any) -> Trajectory: ...

    @abc.abstractmethod
    def run(self, reference: Trajectory, patches: Patches, **limits: Any) -> Taken: ...


class InLegs(UpdateRuns):
    """Each leg starts the trainer anew, as a real resume does."""

    def __init__(
        self, on_a_rank: Callable[[Leg, Path], Trajectory], ranks: int, folder: Path
    ) -> None:
        """`on_a_rank` gets a folder for its run too. Every run may write to `folder/cache`."""
        self._on_a_rank, self._ranks, self._folder = on_a_rank, ranks, folder

    def reference(self, patches: Patches, **limits: Any) -> Trajectory:
        return self._take(Leg(), patches, limits).ranks[0]

    def run(self, reference: Trajectory, patches: Patches, **limits: Any) -> Taken:
        if not reference.keeps_state:
            return self._take(Leg(reference), patches, limits)
        (cache := self._folder / "cache").mkdir(exist_ok=True)
        checkpoints, whole = Path(tempfile.mkdtemp(dir=cache)), None
        try:
            whole = self._take(Leg(reference, checkpoints), patches, limits)
            rest = self._take(Leg(reference, checkpoints, whole.ranks), patches, limits)
        except RankError as error:
            whole = whole or self._take(Leg(reference), patches, limits)
            return whole._replace(resumed=cause_of(error))
        return Taken(whole.ranks, (*whole.statuses, *rest.statuses), rest.ranks)

    def _take(self, leg: Leg, patches: Patches, limits: Mapping[str, Any]) -> Taken:
        on_a_rank, run = self._on_a_rank, Path(tempfile.mkdtemp(dir=self._folder))
        work = bounded(lambda: (on_a_rank(leg, run), status(), [*sys.modules]))
        ranks = self._ranks if leg.reference else 1
        # Ranks wait for the one that prepares the data or writes a file.
        found = run_patched(work, ranks, patches, **{**limits, "idle": None})
        import_for_later_ranks(found[0][2])
        return Taken([each[0] for each in found], [each[1] for each in found], None)
