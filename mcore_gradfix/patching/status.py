"""What `status()` returns."""

import enum
from dataclasses import dataclass

RESTORED = "restored: another library replaced"


class State(str, enum.Enum):
    OFF = "off"
    """Not applied, or left out by `apply()`'s arguments."""
    WAITING = "waiting"
    """On, and waiting for its target to be imported."""
    ACTIVE = "active"
    """In place. It changes a model only if that model has the fault."""
    NOT_NEEDED = "not_needed"
    """The faulty code is not installed, or cannot run here."""
    UNSUPPORTED = "unsupported"
    """The installed code has an unknown shape, and was left alone."""
    DISPLACED = "displaced"
    """Another library replaced what the patch had wrapped."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: State
    why: str
    """The reason for the state."""
    fault: str
    trigger: str
    upstream: tuple[str, ...]
    package: str
    version: str | None
    """The version of `package` that is installed."""
    affected: str
    """The releases of `package` that are known to have the fault."""
    known_affected: bool
    """Whether `version` is one of them. Another release may have the fault all the same."""
    changes: tuple[str, ...]
    """What the patch has changed on this rank."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def acts(self) -> tuple[str, ...]:
        """What it has done to the job. Putting its own wrapper back is nothing of that."""
        return (*self.changes, *(note for note in self.notes if not note.startswith(RESTORED)))
