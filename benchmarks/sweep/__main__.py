"""Run the sweep on each of its stacks. Exits with 1 if a patched layout differs from one rank."""

import argparse
import sys

from ..processes import install_all, run_module
from .plan import AGAINST, STACKS, judged


def main() -> None:
    argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__).parse_args()
    install_all(STACKS)
    for stack in STACKS:
        if not run_module(f"{__package__}.measure", stack, stacks=[stack]):
            sys.exit(f"FAILED: the sweep did not finish on {stack}")
    wrong = [case for case, found in judged().items() if found["still_wrong"]]
    if layouts := [" ".join(case) for case in wrong if AGAINST not in case]:
        sys.exit(f"FAILED: wrong with the patches on: {'; '.join(layouts)}")


if __name__ == "__main__":
    main()
