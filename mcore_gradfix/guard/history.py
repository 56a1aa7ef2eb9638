"""What this rank has learned about its parameters on earlier steps."""

import enum
from dataclasses import dataclass, field

from .diagnoses import Diagnosis, Observation
from .parameters import ParamInfo, ParamKey


class Placement(enum.Enum):
    SHARD = enum.auto()
    REPLICA = enum.auto()
    UNKNOWABLE = enum.auto()
    """It was reported, and later steps cannot tell more: shards and drifting replicas diverge."""


@dataclass
class History:
    placements: dict[ParamKey, Placement] = field(default_factory=dict)
    """Decided once. A replica that drifts would later pass for a shard."""
    suspicions: dict[ParamKey, Diagnosis] = field(default_factory=dict)
    had_parts: set[ParamKey] = field(default_factory=set)
    """Rightly summed so far. Parts are equal in a step where the ranks' tokens are."""
    never_judged: list[Observation] = field(default_factory=list)
    """Reasons for not judging that only the first step could show."""
    _judged: dict[str, set[ParamKey]] = field(default_factory=dict)

    def judged(self, check: str) -> set[ParamKey]:
        """A later zero or overflow does not reopen these."""
        return self._judged.setdefault(check, set())

    def confirms(self, param: ParamInfo, diagnosis: Diagnosis) -> bool:
        """Whether weak evidence said the same last time."""
        before, self.suspicions[param.key] = self.suspicions.get(param.key), diagnosis
        return before is diagnosis
