"""Run tasks a few at a time, in their order, and go on after a failure."""

import queue
import subprocess
import threading
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import stacks
from stacks.install import compile_checkout, install

from .plan import Task


class Outcome(NamedTuple):
    task: Task
    has_passed: bool
    seconds: float
    """Without those of installing."""
    output: str


def outcomes(tasks: Sequence[Task], logs: Path, at_a_time: int) -> Generator[Outcome, None, None]:
    """As they end. Closing this ends the tasks that are running."""
    waiting, is_over = iter(tasks), threading.Event()
    ended: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
    started: list[subprocess.Popen[bytes]] = []
    starting = threading.Lock()

    def run(task: Task) -> Outcome:
        install(task.stack)
        compile_checkout(task.stack)
        log, start = logs / f"{task.name}.log", time.monotonic()
        with starting, log.open("w") as file:
            if is_over.is_set():
                raise InterruptedError
            process = subprocess.Popen(
                [stacks.python_of(task.stack), *task.arguments],
                cwd=stacks.ROOT,
                env=stacks.variables_for(task.stack),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
            started.append(process)
        has_passed = process.wait() == 0
        return Outcome(task, has_passed, time.monotonic() - start, log.read_text(errors="replace"))

    def work() -> None:
        while not is_over.is_set() and (task := next(waiting, None)):
            try:
                ended.put(run(task))
            except Exception as error:  # a stack that cannot be installed fails only its own tasks
                ended.put(Outcome(task, False, 0, f"{type(error).__name__}: {error}"))

    logs.mkdir(parents=True, exist_ok=True)
    for _ in range(at_a_time):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield from (ended.get() for _ in tasks)
    finally:
        with starting:
            is_over.set()
            for process in started:
                process.terminate()  # its ranks follow
