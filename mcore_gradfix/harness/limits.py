"""A rank's memory: how much a shrunk model may take, and what new memory holds."""

import contextlib
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ..compare.errors import CannotJudge
from . import accelerator

T = TypeVar("T")

MAX_GIGABYTES = 4
"""For each rank, beyond the imported stack."""


@contextlib.contextmanager
def memory_limit(gigabytes: float, what: str) -> Iterator[None]:
    """A request beyond it fails at once, before any of that memory is touched."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limit = in_use + int(gigabytes * 2**30)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    except (MemoryError, RuntimeError) as error:
        # torch raises a plain RuntimeError, from its allocator or before it.
        signs = ("can't allocate memory", "size calculation overflowed")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        raise CannotJudge(
            f"{what} needs over {gigabytes:g} GB of memory, which is the limit. "
            "Look for a size in the config that is far too large"
        ) from error


def bounded(work: Callable[[], T]) -> Callable[[], T]:
    def within_the_limit() -> Any:
        with memory_limit(MAX_GIGABYTES, "the shrunk model"):
            return work()

    # A driver maps gigabytes of its own.
    return within_the_limit if accelerator.in_use() == "cpu" else work


@contextlib.contextmanager
def dirty_memory() -> Iterator[None]:
    """New tensors hold NaN, where by luck they might hold zeros."""
    import torch

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
