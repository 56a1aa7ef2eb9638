"""Run every cost benchmark, each in a process of its own."""

import argparse
import sys

from ..processes import install_all, run_module

BENCHMARKS = (
    "step",
    "megatron_bridge",
    "deepspeed",
    "ulysses",
    "startup",
    "inert_pth",
    "model_setup",
    "check_cost",
    "command_cost",
    "script_cost",
    "guard",
    "selftest",
)
STACKS = {
    "megatron_bridge": ["megatron-bridge-0.6.2"],
    "deepspeed": ["deepspeed-0.18.5"],
    "ulysses": ["deepspeed-0.14.2"],
    "command_cost": ["swift-4.6.0"],
    "script_cost": ["mcore-0.21.0"],
    "selftest": ["swift-4.6.0"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="with few repeats")
    options = ["--quick"] if parser.parse_args().quick else []
    install_all(stack for stacks in STACKS.values() for stack in stacks)
    for name in BENCHMARKS:
        if not run_module(f"{__package__}.{name}", *options, stacks=STACKS.get(name, ())):
            sys.exit(f"FAILED: {name} did not finish")


if __name__ == "__main__":
    main()
