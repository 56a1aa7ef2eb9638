"""Run every cost benchmark, each in a process of its own."""

import argparse
import sys

from stacks import BASE

from ..processes import install_all, run_module

STEPS = {"megatron": BASE, "deepspeed": "deepspeed-0.20.4", "trainer": "trainer-5.27.1"}
BENCHMARKS = {
    **{f"step {name} {size}": stack for size in ("real", "tiny") for name, stack in STEPS.items()},
    **dict.fromkeys(("startup", "check_cost", "guard"), BASE),
    **dict.fromkeys(("command_cost", "selftest"), "swift-4.6.0"),
    "script_cost": "mcore-0.21.0",
}


def main() -> None:
    argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__).parse_args()
    install_all(BENCHMARKS.values())
    for words, stack in BENCHMARKS.items():
        if not run_module(*f"{__package__}.{words}".split(), stacks=[stack]):
            sys.exit(f"FAILED: {words} did not finish")


if __name__ == "__main__":
    main()
