"""Measure each suite on each of its stacks, one process at a time, then judge.

Exits with 1 if a patched result is wrong, or if the releases that a patch declares as affected are
not those where its fault shows.

To measure one suite on one stack, name them, as in `core@mcore-0.21.0`.
"""

import argparse
import sys

import stacks

from ..processes import install_all, run_module
from .saved import MEASURED
from .verdict import problems


def _commands() -> dict[str, list[str]]:
    """For each `SUITE@STACK`, a module of this package and its arguments."""
    return {
        f"{suite.name}@{stack}": ["measure", suite.name, stack]
        for suite in MEASURED
        for stack in stacks.of(suite)
    }


def _stacks(name: str) -> list[str]:
    return name.partition("@")[2].split("+")


def _run(name: str, module: str, *arguments: str) -> bool:
    return run_module(f"{__package__}.{module}", *arguments, stacks=_stacks(name))


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SUITE[@STACK]", help="measure only these again")
    only, commands = parser.parse_args().only, _commands()
    known = {word for name in commands for word in (name, name.partition("@")[0])}
    if unknown := set(only) - known:
        parser.error(f"unknown {', '.join(sorted(unknown))}; there are {', '.join(commands)}")
    chosen = [name for name in commands if not only or {name, name.partition("@")[0]} & {*only}]
    install_all(stack for name in chosen for stack in _stacks(name))

    found = [f"{name} did not finish" for name in chosen if not _run(name, *commands[name])]
    if found := found or problems():
        print(*(f"FAILED: {problem}" for problem in found), sep="\n")
        return 1
    print("Every patched result is right, and every patch declares the releases that were found.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
