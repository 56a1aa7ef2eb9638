"""Train each case on one rank, unpatched and patched, then plot it.

Exits with 1 if a patched run's replicas differ, or if its first norm is not one rank's.
"""

import argparse
import logging
import sys
import warnings

from mcore_gradfix import cpu, harness

from .. import results
from .cases import CASES
from .plot import draw
from .saved import SNAPSHOT_EVERY, problems


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="orders of the data; default: 3")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown {', '.join(sorted(unknown))}; there are {', '.join(CASES)}")
    if options.seeds < 1 or options.steps < 1 or options.steps % SNAPSHOT_EVERY:
        parser.error(f"--seeds must be 1 or more, and --steps a multiple of {SNAPSHOT_EVERY}")

    cpu.preload(*harness.STACK)
    from .measure import measure

    warnings.filterwarnings("ignore", "The .grad attribute")  # from the frameworks' set-up
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    for name in options.cases or CASES:
        figures = measure(CASES[name], options.steps, range(options.seeds))
        results.save(f"training/{name}", figures)
        if found := problems(figures):
            sys.exit(f"FAILED: {name}: {'; '.join(found)}")
    draw()


if __name__ == "__main__":
    main()
