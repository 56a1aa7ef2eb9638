"""What `import mcore_gradfix; apply()` costs, as a share of importing the training stack.

Both are timed in the same fresh process, so the share does not depend on the machine's load.
Our time includes the work that our import hooks do later, while the frameworks are imported, and
the standard modules that we import first, though torch needs them anyway. A second figure counts
those as the stack's, and so is how much later a job starts.
"""

import gc
import os
import subprocess
import sys
import time
from typing import Any

ORDERS = ("before", "after")


def share_in_this_process(order: str, first: list[str]) -> float:
    ours = 0.0

    def import_the_stack() -> None:
        from mcore_gradfix import cpu, harness

        cpu.preload(*harness.STACK)
        gc.collect()  # `preload` puts off that of the stack's objects, which would fall to us

    def time_hooks() -> None:
        from mcore_gradfix.patching.installation import Installation

        on_import = Installation._on_import

        def timed(*args: Any) -> None:
            nonlocal ours
            start = time.perf_counter()
            on_import(*args)
            ours += time.perf_counter() - start

        Installation._on_import = timed  # type: ignore[assignment]

    def apply() -> None:
        nonlocal ours
        in_hooks, start = ours, time.perf_counter()
        mcore_gradfix.apply()
        ours = in_hooks + time.perf_counter() - start

    began = time.perf_counter()
    for name in first:
        __import__(name)
    start = time.perf_counter()
    import mcore_gradfix

    ours += time.perf_counter() - start
    time_hooks()
    for step in (apply, import_the_stack) if order == "before" else (import_the_stack, apply):
        step()
    stack = time.perf_counter() - began - ours
    if not any(found.state == "active" for found in mcore_gradfix.status().values()):
        raise RuntimeError("no patch took hold, so nothing was measured")
    return ours / stack


def standard_modules_of_torch() -> list[str]:
    code = "import sys, torch; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300).split()
    return [name for name in names if name.partition(".")[0] in sys.stdlib_module_names]


def share_in_a_fresh_process(order: str, first: list[str]) -> float:
    code = f"from {__package__}.startup import *; print(share_in_this_process({order!r}, {first}))"
    as_installed = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs
    printed = subprocess.check_output([sys.executable, "-c", code], env=as_installed, timeout=300)
    return float(printed.split()[-1])


def main() -> None:
    # Not at the top: the measured process must not have their standard modules for free.
    from benchmarks.results import save, spread

    from .options import repeats

    count = repeats(__doc__, usual=5, quick=2)
    share_in_a_fresh_process(ORDERS[0], [])  # fills the bytecode and file caches
    figures = {
        name: {o: spread(share_in_a_fresh_process(o, first) for _ in range(count)) for o in ORDERS}
        for name, first in (("shares", []), ("added", standard_modules_of_torch()))
    }
    save("cost/startup", {"repeats": count, **figures})


if __name__ == "__main__":
    main()
