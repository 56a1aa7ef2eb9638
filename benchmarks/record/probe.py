"""Measure the recorder from inside a step, whose own time would drown it in noise."""

import itertools
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch

from mcore_gradfix.record.forward import ForwardPasses
from mcore_gradfix.record.optimizers import FrameworkOptimizers, TorchOptimizers

from ..cost.memory import tensor_allocations

# All that a step runs of the recorder, but a few lines of hooks.
_ENTRY_POINTS = {
    FrameworkOptimizers: ("_read", "_write"),
    TorchOptimizers: ("_before", "_after"),
    ForwardPasses: ("_before", "_after"),
}


class Probe:
    """It stays on for the life of the process, so make it in a rank, before `apply()`."""

    def __init__(self) -> None:
        self._spent: list[float] = []
        for owner, names in _ENTRY_POINTS.items():
            for name in names:
                setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Any) -> Any:
        def wrapper(*args: Any) -> Any:
            with torch._C.DisableTorchFunction():  # the CPU stack's, as for the hash check
                start = time.process_time()
                result = method(*args)
                self._spent.append(time.process_time() - start)
            return result

        return wrapper

    def calls(self, work: Callable[[], object]) -> list[float]:
        """The CPU time of each of `work`'s calls of the recorder."""
        self._spent = []
        work()
        return [*self._spent]

    def seconds(self, work: Callable[[], object]) -> float:
        return sum(self.calls(work))


def memory(work: Callable[[], object]) -> tuple[int, int]:
    """The peak of tensors plus that of Python's objects, and the tensors left at the end."""
    host: list[int] = []

    def traced() -> None:
        tracemalloc.start()
        work()
        host.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    held = [*itertools.accumulate(tensor_allocations(traced), initial=0)]
    return max(held) + host[0], held[-1]
