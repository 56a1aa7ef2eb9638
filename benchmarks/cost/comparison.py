"""One job's step, patched over unpatched. A second unpatched job is the control.

In each round all three take a step at the same time, on the same cores, so that a change in the
machine's speed falls on them alike. A step's cost is the CPU time of both its ranks, which on CPU
ranks includes the collectives.
"""

import contextlib
import logging
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mcore_gradfix

from . import collectives, work
from .memory import peak_tensor_bytes
from .pairs import against_control
from .turns import RANKS, Build, Step, live_job

_ARMS = ("unpatched", "patched", "control")


def _seconds(step: Step) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def _patches_that_acted(_: Step) -> list[str]:
    return [name for name, found in mcore_gradfix.status().items() if found.acts]


def compare(build: Build, rounds: int, counts_work: bool) -> dict[str, Any]:
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    with contextlib.ExitStack() as stack:
        jobs = {arm: stack.enter_context(live_job(build, arm == "patched")) for arm in _ARMS}
        with ThreadPoolExecutor(len(jobs)) as pool:
            # The first step has one-off work.
            _, *taken = (
                [*pool.map(lambda ask: sum(ask(_seconds)), jobs.values())]
                for _ in range(1 + rounds)
            )
        seconds = dict(zip(jobs, zip(*taken, strict=True), strict=True))
        found: dict[str, Any] = {
            "rounds": rounds,
            "unpatched_seconds": statistics.median(seconds["unpatched"]) / RANKS,
            "cpu": against_control(seconds, "unpatched"),
        }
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
