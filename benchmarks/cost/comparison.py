"""One job's step, patched over unpatched. A second unpatched job is the control.

Each round takes one step of each. Wall time is the slower rank's, and CPU time is the sum of both.
Rounds go on until every interval is narrow, or up to `MOST_ROUNDS`.
"""

import contextlib
import functools
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import mcore_gradfix

from . import collectives, work
from .memory import peak_tensor_bytes
from .pairs import against_control, in_turns, is_sharp
from .turns import Build, Step, live_job

_ARMS = ("unpatched", "patched", "control")
MOST_ROUNDS = 480
_BATCH = 24  # rounds, in which each order of the arms comes four times


def _seconds(step: Step) -> tuple[float, float]:
    clock, cpu = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - clock, time.process_time() - cpu


def _patches_that_acted(_: Step) -> list[str]:
    return [name for name, found in mcore_gradfix.status().items() if found.acts]


def _ratios(seconds: dict[str, list[Any]]) -> dict[str, Any]:
    clock = {arm: [max(each for each, _ in ranks) for ranks in seconds[arm]] for arm in _ARMS}
    cpu = {arm: [sum(each for _, each in ranks) for ranks in seconds[arm]] for arm in _ARMS}
    return {
        "rounds": len(clock["unpatched"]),
        "unpatched_seconds": statistics.median(clock["unpatched"]),
        "clock": against_control(clock, "unpatched"),
        "cpu": against_control(cpu, "unpatched"),
    }


def _timed(measured: Callable[[Any, int], dict[str, Any]], most_rounds: int) -> dict[str, Any]:
    """Until the intervals are narrow enough. Where they lie has no say in that."""
    seconds: dict[str, list[Any]] = {arm: [] for arm in _ARMS}
    timing: dict[str, Any] = {}
    while (left := most_rounds - len(seconds["control"])) and not (timing and is_sharp(timing)):
        for arm, more in measured(_seconds, min(_BATCH, left)).items():
            seconds[arm] += more
        timing = _ratios(seconds)
    return timing


def compare(build: Build, most_rounds: int) -> dict[str, Any]:
    """With no rounds, it only counts."""
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    arms = _ARMS if most_rounds else _ARMS[:2]
    with contextlib.ExitStack() as stack:
        jobs = {arm: stack.enter_context(live_job(build, arm == "patched")) for arm in arms}

        def measured(measure: Any, times: int) -> dict[str, list[list[Any]]]:
            return in_turns({a: functools.partial(ask, measure) for a, ask in jobs.items()}, times)

        measured(_seconds, 1)  # the first step has one-off work
        timing = _timed(measured, most_rounds)
        pair = {arm: jobs[arm] for arm in _ARMS[:2]}
        return {
            "patches": sorted({n for rank in jobs["patched"](_patches_that_acted) for n in rank}),
            **timing,
            "peak_bytes": {arm: max(ask(peak_tensor_bytes)) for arm, ask in pair.items()},
            "work": {arm: _added_up(ask(work.count)) for arm, ask in pair.items()},
            "collectives": [
                *collectives.side_by_side(*(ask(collectives.count)[0] for ask in pair.values()))
            ],
        }


def _added_up(ranks: list[dict[str, int]]) -> dict[str, int]:
    return {kind: sum(rank[kind] for rank in ranks) for kind in ranks[0]}
