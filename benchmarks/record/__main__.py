"""Run every benchmark of `record` and `diff`, each in a process of its own."""

import argparse
import sys

from ..processes import install_all, run_module
from . import monitor, saved_grads

BENCHMARKS = {"cost": [], "ranks": [], "peers_cost": [monitor.STACK], "faults": [monitor.STACK]}


def main() -> None:
    argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__).parse_args()
    install_all((monitor.STACK, saved_grads.STACK))
    for name, stacks in BENCHMARKS.items():
        if not run_module(f"{__package__}.{name}", stacks=stacks):
            sys.exit(f"FAILED: {name} did not finish")


if __name__ == "__main__":
    main()
