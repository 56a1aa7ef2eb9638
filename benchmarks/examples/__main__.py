"""Check the examples in a checkout of TRL or LLaMA-Factory, with stand-ins for their downloads."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from mcore_gradfix.cpu.transformers import preload_transformers

from ..processes import install_all, run_module
from .show import STACKS

_IMPORTED_ONCE = {"trl": "trl.trainer.sft_trainer", "llamafactory": "llamafactory.train.tuner"}


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("project", choices=STACKS)
    parser.add_argument("checkout", type=Path, help="of the release that its stack pins")
    parser.add_argument("patterns", nargs="*", help="check only these examples again")
    parser.add_argument("--here", action="store_true", help="on the stack that is on the path")
    arguments = parser.parse_args()
    if not (arguments.checkout / "examples").is_dir():
        parser.error(f"{arguments.checkout} has no folder of examples")
    if not arguments.here:
        install_all(stacks := [STACKS[arguments.project]])
        return int(not run_module(str(__package__), "--here", *sys.argv[1:], stacks=stacks))
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path[:] = map(os.path.abspath, sys.path)  # each example runs in another folder
    preload_transformers("transformers.trainer", "datasets", _IMPORTED_ONCE[arguments.project])
    measure = importlib.import_module(f"{__package__}.measure").measure
    measure(arguments.project, arguments.checkout.resolve(), arguments.patterns)
    return 0


if __name__ == "__main__":
    sys.exit(main())
