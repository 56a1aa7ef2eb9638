"""One job's step, patched over unpatched. A second unpatched job is the control.

Each round takes one step of each. Wall time is the slower rank's, and CPU time is the sum of both.
"""

import contextlib
import functools
import logging
import statistics
import time
from typing import Any

import mcore_gradfix

from . import collectives, work
from .memory import peak_tensor_bytes
from .pairs import against_control, in_turns
from .turns import Build, Step, live_job

_ARMS = ("unpatched", "patched", "control")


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


def compare(build: Build, rounds: int, counts_work: bool) -> dict[str, Any]:
    """With a multiple of six `rounds`, each order of the arms comes equally often."""
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    with contextlib.ExitStack() as stack:
        jobs = {arm: stack.enter_context(live_job(build, arm == "patched")) for arm in _ARMS}
        steps = {arm: functools.partial(ask, _seconds) for arm, ask in jobs.items()}
        in_turns(steps, 2)  # the first steps have one-off work
        found = _ratios(in_turns(steps, rounds))
        pair = {arm: jobs[arm] for arm in _ARMS[:2]}
        found["patches"] = sorted(
            {n for rank in pair["patched"](_patches_that_acted) for n in rank}
        )
        found["peak_bytes"] = {arm: max(ask(peak_tensor_bytes)) for arm, ask in pair.items()}
        if counts_work:
            found["work"] = {arm: _added_up(ask(work.count)) for arm, ask in pair.items()}
            counted = (ask(collectives.count)[0] for ask in pair.values())
            found["collectives"] = [*collectives.side_by_side(*counted)]
        return found


def _added_up(ranks: list[dict[str, int]]) -> dict[str, int]:
    return {kind: sum(rank[kind] for rank in ranks) for kind in ranks[0]}
