"""Run the generated jobs on each stack. Exits with 1 if one breaks the property."""

import argparse
import sys

from ..processes import install_all, run_module
from .plan import PARTS
from .show import failures


def main() -> None:
    argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__).parse_args()
    install_all(stack for _, stack in PARTS)
    for kind, stack in PARTS:
        if not run_module(f"{__package__}.measure", kind, stack, stacks=[stack]):
            sys.exit(f"FAILED: the jobs did not finish on {stack}")
    if found := failures():
        sys.exit("FAILED:\n" + "\n".join(found))


if __name__ == "__main__":
    main()
