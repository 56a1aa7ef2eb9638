"""Stand in for `python -c` and `python -` in a shell script that has to change nothing."""

import os
import sys
from pathlib import Path

from .isolation import isolate

if __name__ == "__main__":
    scratch, (way, *rest) = Path(os.environ["__scratch"]), sys.argv[1:] or ["-"]  # noqa: SIM112
    code = rest.pop(0) if way == "-c" else sys.stdin.read()
    sys.argv, sys.dont_write_bytecode = [way, *rest], True
    isolate(scratch, scratch, compiles=False)
    exec(code, {"__name__": "__main__"})
