"""Give each group of cases a process of its own, since frameworks cannot be unloaded."""

import importlib
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from ..harness import accelerator
from ..harness.cleanup import end_with_the_parent
from ..harness.output import silence
from ..rigs.cases import Case
from .machine import Machine
from .plan import by_process
from .results import CaseResult
from .trial import NO_KERNEL, cause_of, tried


def results(cases: Sequence[Case], machine: Machine, verbose: bool) -> Iterator[CaseResult]:
    """As they come. What the accelerators cannot run goes to CPU ranks."""
    left = [case for case in cases if machine.device_for(case.layout.world_size) == "cpu"]
    for result in _on(machine.device, [c for c in cases if c not in left], 1, verbose):
        if NO_KERNEL in str(result.why):
            left.append(result.case)
        else:
            yield result
    yield from _on("cpu", left, machine.cores, verbose)


def _on(device: str, cases: Sequence[Case], at_a_time: int, verbose: bool) -> Iterator[CaseResult]:
    """Jobs that shared an accelerator would compete for HCCL's ports."""
    waiting = by_process(cases)
    context = multiprocessing.get_context("fork")
    running: dict[Any, tuple[Any, list[Case]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_a_time:
                group, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                worker = context.Process(target=_work, args=(group, device, verbose, theirs))
                worker.start()
                theirs.close()
                running[ours] = worker, group
            for pipe in wait(running):
                yield from (replace(each, device=device) for each in _next_of(pipe, running))
    finally:
        for worker, _ in running.values():
            worker.kill()  # its ranks follow
            worker.join()


def _next_of(pipe: Any, running: dict[Any, tuple[Any, list[Case]]]) -> list[CaseResult]:
    worker, left = running[pipe]
    try:
        fields = pipe.recv()
    except EOFError:
        worker.join()
        del running[pipe]
        why = f"the process for these cases ended with code {worker.exitcode}"
        return [CaseResult(case, "not_run", why=why) for case in left]
    return [CaseResult(left.pop(0), **fields)]


def _work(cases: Sequence[Case], device: str, verbose: bool, pipe: Any) -> None:
    end_with_the_parent()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with silence(not verbose):
        for result in _tried(cases, device):
            pipe.send({name: each for name, each in vars(result).items() if name != "case"})


def _tried(cases: Sequence[Case], device: str) -> Iterator[CaseResult]:
    try:
        cases[0].suite.load(device)
        # The ranks need the cores, and a pool of threads does not survive a fork.
        importlib.import_module("torch").set_num_threads(1)
    except Exception as error:  # a broken framework can raise anything
        why = f"cannot load the training stack: {cause_of(error)}"
        yield from (CaseResult(case, "not_run", why=why) for case in cases)
    else:
        yield from (tried(case, accelerator.tolerance(device)) for case in cases)
