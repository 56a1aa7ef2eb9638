"""One job's step, patched over unpatched. A second unpatched job is the control."""

import contextlib
import functools
import logging
import statistics
import time
from typing import Any

import mcore_gradfix

from . import collectives
from .memory import peak_tensor_bytes
from .pairs import against_control, in_turns
from .turns import Build, Step, live_job

_ARMS = ("unpatched", "patched", "control")


def _seconds(step: Step) -> tuple[float, float]:
    clock, cpu = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - clock, time.process_time() - cpu


def _patches_that_acted(_: Step) -> list[str]:
    return [name for name, found in mcore_gradfix.status().items() if found.changes or found.notes]


def compare(build: Build, rounds: int) -> dict[str, Any]:
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    with contextlib.ExitStack() as stack:
        jobs = {arm: stack.enter_context(live_job(build, arm == "patched")) for arm in _ARMS}

        def measured(measure: Any, times: int) -> dict[str, list[list[Any]]]:
            return in_turns({a: functools.partial(ask, measure) for a, ask in jobs.items()}, times)

        measured(_seconds, 1)  # the first step has one-off work
        seconds = measured(_seconds, rounds)
        peaks = measured(peak_tensor_bytes, 1)  # a count, which needs no repeat
        tallies = (jobs[arm](collectives.count)[0] for arm in ("unpatched", "patched"))
        counted = [*collectives.side_by_side(*tallies)]
        acted = sorted({name for rank in jobs["patched"](_patches_that_acted) for name in rank})

    clock = {arm: [max(each for each, _ in ranks) for ranks in seconds[arm]] for arm in _ARMS}
    cpu = {arm: [sum(each for _, each in ranks) for ranks in seconds[arm]] for arm in _ARMS}
    return {
        "patches": acted,
        "rounds": rounds,
        "unpatched_seconds": statistics.median(clock["unpatched"]),
        "clock": against_control(clock, "unpatched"),
        "cpu": against_control(cpu, "unpatched"),
        "peak_bytes": {arm: max(peaks[arm][0]) for arm in _ARMS},
        "collectives": counted,
    }
