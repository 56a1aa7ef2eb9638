"""Run a benchmark in a process of its own, since a process can import only one stack."""

import os
import subprocess
import time
from collections.abc import Iterable, Sequence

from stacks import BASE, folder_of, python_of
from stacks.install import install

from .results import ROOT

_TIMEOUT = 7200


def _folders(stacks: Iterable[str]) -> list[str]:
    return [str(folder_of(stack).relative_to(ROOT)) for stack in stacks]


def install_all(stacks: Iterable[str]) -> None:
    """Before anything is timed."""
    for stack in dict.fromkeys(stacks):
        install(stack)


def run_module(module: str, *arguments: str, stacks: Sequence[str] = ()) -> bool:
    """Whether it succeeded. The last of `stacks` comes first on the path, and the first
    decides the interpreter."""
    start = time.monotonic()
    done = subprocess.run(
        [python_of(stacks[0] if stacks else BASE), "-m", module, *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(_folders(reversed(stacks)))},
        timeout=_TIMEOUT,
        check=False,
    )
    print(f"{' '.join((module, *arguments))}: {time.monotonic() - start:.0f} s", flush=True)
    return done.returncode == 0
