"""Let Megatron write a distributed checkpoint from a forked rank."""

import queue
from multiprocessing.context import BaseContext


def collect_results_here() -> None:
    """Megatron spawns a process for that, which would run the caller's script again."""
    BaseContext.Manager = lambda _: queue  # type: ignore[method-assign, assignment, return-value]
