"""Give each silent fault of the catalogue to every tool that can watch its job."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from stacks import needs_python_3_12

from ..processes import install_all, run_module
from ..record.monitor import STACK as MSPROBE
from .cases import by_process


def _stacks(stack: str) -> list[str]:
    layers = stack.split("+")
    is_newer = needs_python_3_12(stack)
    return [*layers, *(["peers-3.12"] if is_newer else ["traincheck-0.2.0", MSPROBE])]


def main() -> None:
    groups = {f"{suite}@{stack}": (suite, stack) for suite, stack in by_process()}
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SUITE@STACK", help="by default, all")
    names = parser.parse_args().only or [*groups]
    if unknown := [name for name in names if name not in groups]:
        parser.error(f"unknown {', '.join(unknown)}; there are {', '.join(groups)}")
    install_all(layer for name in names for layer in _stacks(groups[name][1]))

    def fails(name: str) -> bool:
        suite, stack = groups[name]
        return not run_module(f"{__package__}.measure", suite, stack, stacks=_stacks(stack))

    with ThreadPoolExecutor(2) as pool:  # nothing is timed
        failed = [name for name, bad in zip(names, pool.map(fails, names), strict=True) if bad]
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
