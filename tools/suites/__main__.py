"""Run suites of tests, and install their stacks first.

`test` is what CI runs, and `setup` only installs for that. `matrix` is every test on every stack,
but for what has passed on this very checkout. SUITE@STACK is all of one suite's tests on one stack.
"""

import argparse
import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import stacks
from stacks.install import InstallError, compile_checkout, install

from . import plan
from .passed import Passed
from .pool import Outcome, outcomes

_LOGS = stacks.VENV / "logs"
_INTERRUPTED = 130


def run_all(tasks: Sequence[plan.Task], passed: Passed, logs: Path, jobs: int = 2) -> int:
    start = time.monotonic()
    done: list[Outcome] = []
    print(f"{len(tasks)} to run, with their output in {logs}", flush=True)
    found = outcomes(tasks, logs, jobs)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(found):
        for outcome in found:
            done.append(outcome)
            passed.note(outcome.task.label, outcome.has_passed)
            if not outcome.has_passed:
                print(outcome.output)
            print(f"[{len(done)}/{len(tasks)}] {_line(outcome)}", flush=True)
    failed = [outcome for outcome in done if not outcome.has_passed]
    left = len(tasks) - len(done)
    counts = f"{len(done) - len(failed)} passed, {len(failed)} failed, {left} not run"
    print("", *map(_line, failed), f"{counts}, in {time.monotonic() - start:.0f} s", sep="\n")
    return _INTERRUPTED if left else int(bool(failed))


def _line(outcome: Outcome) -> str:
    *_, last = "", *outcome.output.strip().splitlines()
    result = "passed" if outcome.has_passed else "FAILED"
    return f"{result} {outcome.seconds:5.0f} s  {outcome.task.name}: {last:.100}"


def _set_up() -> None:
    """CI's stacks, with both Pythons at once. A test of the main suite needs the second too."""
    in_ci = sorted({task.stack for task in plan.for_ci()}, key=stacks.needs_python_3_12)
    groups = [[*group] for _, group in itertools.groupby(in_ci, stacks.needs_python_3_12)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda group: [*map(install, group)], groups))


def _become(task: plan.Task, ahead: Sequence[Path]) -> NoReturn:
    install(task.stack)
    compile_checkout(task.stack)
    python, variables = stacks.python_of(task.stack), stacks.variables_for(task.stack, ahead)
    os.chdir(stacks.ROOT)
    os.execve(python, [str(python), *task.arguments], variables)


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("what", metavar="{test,setup,matrix,SUITE@STACK}")
    parser.add_argument("options", nargs="*", help="for pytest, after `--`, with SUITE@STACK")
    parser.add_argument("--ahead", type=Path, help="a folder to put first on that suite's path")
    parser.add_argument("--jobs", type=int, default=2, help="how many suites run at a time")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.what == "setup":
        _set_up()
        return 0
    if arguments.what in ("test", "matrix"):
        _set_up()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        passed = Passed(stacks.ROOT, _LOGS)
        tasks = plan.for_ci() if arguments.what == "test" else plan.for_matrix(passed.labels())
        return run_all(tasks, passed, _LOGS, arguments.jobs)
    if arguments.what not in (known := plan.by_name()):
        suite = arguments.what.partition("@")[0]
        near = [name for name in known if name.startswith(f"{suite}@")] or known
        parser.error(f"unknown {arguments.what}; there are {', '.join(near)}")
    ahead = [arguments.ahead.resolve()] if arguments.ahead else []
    _become(known[arguments.what].with_options(*arguments.options), ahead)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InstallError as error:
        sys.exit(str(error))
