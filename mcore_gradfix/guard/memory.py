"""What this rank has learned about its parameters on earlier steps."""

import enum
from dataclasses import dataclass, field

from .causes import Cause, Note
from .inventory import Entry, Key


class Kind(enum.Enum):
    SHARD = enum.auto()
    REPLICA = enum.auto()
    UNKNOWABLE = enum.auto()
    """It was reported, and later steps cannot tell more: shards and drifting replicas diverge."""


@dataclass
class Memory:
    kinds: dict[Key, Kind] = field(default_factory=dict)
    """Decided once. A replica that drifts would later pass for a shard."""
    suspicions: dict[Key, Cause] = field(default_factory=dict)
    lasting: list[Note] = field(default_factory=list)
    """Reasons for not judging that only the first step could show."""
    _judged: dict[str, set[Key]] = field(default_factory=dict)

    def judged(self, check: str) -> set[Key]:
        """A later zero or overflow does not reopen these."""
        return self._judged.setdefault(check, set())

    def confirms(self, entry: Entry, cause: Cause) -> bool:
        """Whether weak evidence said the same last time."""
        before, self.suspicions[entry.key] = self.suspicions.get(entry.key), cause
        return before is cause
