"""A set of ranks that stays alive, and takes a step whenever it is asked."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist

from mcore_gradfix.harness.runs import run_patched

RANKS = 2
_TIMEOUT = 3600

Step = Callable[[], object]
Build = Callable[[], Step]
Measure = Callable[[Step], Any]
Ask = Callable[[Measure], list[Any]]


@contextlib.contextmanager
def live_job(build: Build, patched: bool) -> Iterator[Ask]:
    """Yields a function that has each rank call `measure(step)`, and returns what they found."""
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(RANKS)), strict=True)

    def serve() -> None:
        step, pipe = build(), theirs[dist.get_rank()]
        while measure := pipe.recv():
            pipe.send(measure(step))

    patches = {"strict": True} if patched else None
    # `run_patched` blocks until its ranks end, so each set has a process to wait in.
    host = multiprocessing.get_context("fork").Process(
        target=run_patched, args=(serve, RANKS, patches), kwargs={"timeout": _TIMEOUT}
    )

    def answer(pipe: Connection) -> Any:
        if pipe not in wait([pipe, host.sentinel]):
            raise RuntimeError("the ranks ended early; their traceback is above")
        return pipe.recv()

    def ask(measure: Measure) -> list[Any]:
        for pipe in ours:
            pipe.send(measure)
        return [answer(pipe) for pipe in ours]

    host.start()
    try:
        yield ask
    finally:
        for pipe in ours:
            pipe.send(None)
        host.join()
