"""Measure each suite on each of its stacks, one process at a time, then judge and plot.

Exits with 1 if a patched result is wrong, if a patch has neither a case nor a reason, or if the
releases that a patch declares as affected are not those where its fault shows.
"""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.results import ROOT
from rigs.stacks import folder_of

from .catalogue import SUITES, ULYSSES_STACK
from .plot import draw_growth
from .verdict import problems

_SECONDS_FOR_A_STACK = 1200


def _commands() -> dict[str, list[str]]:
    """For each `SUITE@STACK`, a module of this package and its arguments."""
    return {
        **{
            f"{name}@{stack}": ["measure", name, stack]
            for name, suite in SUITES.items()
            for stack in suite.stacks
        },
        f"ulysses_steps@{ULYSSES_STACK}": ["ulysses_steps"],
    }


def _folders(name: str) -> list[str]:
    stacks = reversed(name.partition("@")[2].split("+"))
    return [str(folder_of(stack).relative_to(ROOT)) for stack in stacks]


def _run(name: str, module: str, *arguments: str) -> bool:
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.{module}", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(_folders(name))},
        timeout=_SECONDS_FOR_A_STACK,
        check=False,
    )
    print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SUITE[@STACK]", help="measure only these again")
    only, commands = parser.parse_args().only, _commands()
    known = {word for name in commands for word in (name, name.partition("@")[0])}
    if unknown := set(only) - known:
        parser.error(f"unknown {', '.join(sorted(unknown))}; there are {', '.join(commands)}")
    chosen = [name for name in commands if not only or {name, name.partition("@")[0]} & {*only}]
    if missing := {f for name in chosen for f in _folders(name) if not (ROOT / f).is_dir()}:
        parser.error(f"first run: make {' '.join(sorted(missing))}")

    found = [f"{name} did not finish" for name in chosen if not _run(name, *commands[name])]
    if found := found or problems():
        print(*(f"FAILED: {problem}" for problem in found), sep="\n")
        return 1
    draw_growth()
    print("Every patched result is right, and every patch declares the releases that were found.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
