"""Check each job on each stack. Exits with 1 if a patched one differs from one rank."""

import argparse
import sys

from ..processes import install_all, run_module
from .plan import STACKS
from .show import verdicts


def main() -> None:
    argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__).parse_args()
    install_all(STACKS)
    for stack in STACKS:
        if not run_module(f"{__package__}.measure", stack, stacks=[stack]):
            sys.exit(f"FAILED: the sweep did not finish on {stack}")
    found = ((stack, *each) for stack in STACKS for each in verdicts(stack).items())
    if wrong := [f"{job} on {stack}" for stack, job, each in found if each.get("still_wrong")]:
        sys.exit(f"FAILED: wrong with the patches on: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
