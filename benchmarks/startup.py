"""What `import mcore_gradfix; apply()` costs, as a share of importing the training stack.

Both are timed in the same fresh process, so the share does not depend on the machine's load.
Our time includes the work that our import hooks do later, while the frameworks are imported, and
the standard modules that we import first, though the frameworks need them anyway.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import Any

ORDERS = ("before", "after")


def share_in_this_process(order: str) -> float:
    ours = 0.0

    def import_the_stack() -> None:
        from mcore_gradfix import check, cpu

        cpu.preload(*check.STACK)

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
    import mcore_gradfix

    ours += time.perf_counter() - began
    time_hooks()
    for step in (apply, import_the_stack) if order == "before" else (import_the_stack, apply):
        step()
    stack = time.perf_counter() - began - ours
    if not any(found.state == "active" for found in mcore_gradfix.status().values()):
        raise RuntimeError("no patch took hold, so nothing was measured")
    return ours / stack


def share_in_a_fresh_process(order: str) -> float:
    command = [sys.executable, __file__, "--once", order]
    as_installed = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs
    return float(subprocess.check_output(command, env=as_installed, timeout=300).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--once", choices=ORDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        print(share_in_this_process(arguments.once))
        return
    share_in_a_fresh_process(ORDERS[0])  # fills the bytecode and file caches
    for order in ORDERS:
        shares = [share_in_a_fresh_process(order) for _ in range(arguments.repeats)]
        print(
            f"apply() {order} the frameworks are imported: {statistics.median(shares):.2%} "
            f"of their import time (from {min(shares):.2%} to {max(shares):.2%})"
        )


if __name__ == "__main__":
    main()
