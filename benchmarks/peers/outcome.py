"""What a tool said about a job, and the CPU time that it took."""

import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    alarms: list[str]
    """Empty if the tool found nothing."""
    cpu_seconds: float


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """CPU time, with that of the processes that `work` waits for. Waiting itself does not count."""
    before = _cpu_seconds()
    return work(), _cpu_seconds() - before


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
