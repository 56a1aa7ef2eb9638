"""Give every case to every tool, and save who raised an alarm and what it cost."""

import argparse
import dataclasses
import importlib.util
from typing import Any

from mcore_gradfix import cpu, harness
from mcore_gradfix.harness.output import silence

from .. import results
from .cases import Case, cases

# Imported before the ranks are forked, so that no tool's time holds an import.
_TOOLS = ("mcore_gradfix.guard.model_monitor", "traincheck.infer_engine", "traincheck.checker")
_PACKAGES = (*results.FRAMEWORKS, "traincheck")


def measure(case: Case) -> dict[str, Any]:
    from .in_job import train
    from .invariants import learn, run_traincheck
    from .offline import run_check

    training = train(case)
    outcomes = {**training.outcomes, "check": run_check(case), "TrainCheck": run_traincheck(case)}
    return {
        "job": str(case.setup),
        "fault": case.fault,
        "patches_off": case.skip,
        "error_against_one_rank": training.error,
        "step_cpu_seconds": training.step_cpu_seconds,
        "traincheck_learning_cpu_seconds": learn(case.setup).cpu_seconds,
        "tools": {tool: dataclasses.asdict(outcome) for tool, outcome in outcomes.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.parse_args()
    if importlib.util.find_spec("traincheck") is None:
        parser.error("TrainCheck is missing: run `make bench-peers`")
    cpu.preload(*harness.STACK, *_TOOLS)
    rows = []
    for case in cases():
        with silence(errors_too=True):
            rows.append(row := measure(case))
        alarmed = ", ".join(tool for tool, outcome in row["tools"].items() if outcome["alarms"])
        print(f"{row['job']} ({case.fault or 'sound'}): {alarmed or 'no alarm'}", flush=True)
    results.save("peers", rows, _PACKAGES)


if __name__ == "__main__":
    main()
