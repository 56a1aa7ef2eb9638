"""Run every cost benchmark, each in a process of its own."""

import argparse
import os
import subprocess
import sys

from benchmarks.results import ROOT

BENCHMARKS = ("step", "ulysses", "startup", "inert_pth", "model_setup", "check_cost", "guard")
STACKS = {"ulysses": ROOT / ".venv" / "stacks" / "deepspeed-0.14.2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="with few repeats")
    options = ["--quick"] if parser.parse_args().quick else []
    if missing := [stack for stack in STACKS.values() if not stack.is_dir()]:
        parser.error(f"run `make {missing[0].relative_to(ROOT)}` first")
    for name in BENCHMARKS:
        print(f"benchmarks.cost.{name}", flush=True)
        path = {"PYTHONPATH": str(STACKS[name])} if name in STACKS else {}
        command = [sys.executable, "-m", f"benchmarks.cost.{name}", *options]
        subprocess.run(command, cwd=ROOT, env=os.environ | path, check=True)


if __name__ == "__main__":
    main()
