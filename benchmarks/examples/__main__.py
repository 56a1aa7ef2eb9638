"""Check the examples in a checkout of a trainer, with stand-ins for their downloads."""

import argparse
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from mcore_gradfix import cpu, harness
from mcore_gradfix.cpu.transformers import preload_transformers

from ..processes import install_all, run_module
from .show import STACKS

_ON_TRAINER = ("transformers.trainer", "datasets")
_IMPORTED_ONCE: dict[str, tuple[Any, ...]] = {
    "trl": (preload_transformers, *_ON_TRAINER, "trl.trainer.sft_trainer"),
    "llamafactory": (preload_transformers, *_ON_TRAINER, "llamafactory.train.tuner"),
    "ms-swift": (cpu.preload, *harness.STACK, "mcore_gradfix.check.trainers.ms_swift.plan"),
    "megatron-core": (cpu.preload, *harness.MEGATRON, "megatron.training.training"),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("project", choices=STACKS)
    parser.add_argument("checkout", type=Path, help="of a release near the one that its stack pins")
    parser.add_argument("patterns", nargs="*", help="check only these examples again")
    parser.add_argument("--here", action="store_true", help="on the stack that is on the path")
    arguments = parser.parse_args()
    if not (arguments.checkout / "examples").is_dir():
        parser.error(f"{arguments.checkout} has no folder of examples")
    if not arguments.here:
        install_all(stacks := STACKS[arguments.project].split("+"))
        return int(not run_module(str(__package__), "--here", *sys.argv[1:], stacks=stacks))
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path[:] = map(os.path.abspath, sys.path)  # each example runs in another folder
    if arguments.project == "megatron-core":  # its scripts run on the checkout's own
        sys.path.insert(0, str(arguments.checkout.resolve()))
    preload, *modules = _IMPORTED_ONCE[arguments.project]
    preload(*modules)
    measure = importlib.import_module(f"{__package__}.measure").measure
    measure(arguments.project, arguments.checkout.resolve(), arguments.patterns)
    return 0


if __name__ == "__main__":
    sys.exit(main())
