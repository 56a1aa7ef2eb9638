"""Sweep every model type and head under accumulation, DDP and TP, with the patches off and on."""

import sys

from mcore_gradfix.rigs.suites import TRAINER

from ..processes import install_all, run_module

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        del sys.argv[1]
        TRAINER.load()
        from .measure import main

        sys.exit(main())
    install_all([TRAINER.base])
    sys.exit(not run_module(str(__package__), "--here", *sys.argv[1:], stacks=[TRAINER.base]))
