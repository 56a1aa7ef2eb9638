"""The time, peak memory and collectives of a step on two ranks, patched over unpatched.

`comparison` has the timing. Work is counted only in the tiny jobs.
"""

import argparse
import ctypes
import functools
import importlib
from types import ModuleType

from benchmarks.results import FRAMEWORKS, save
from mcore_gradfix.cpu.deepspeed import hide_what_needs_a_gpu
from mcore_gradfix.rigs.suites import BRIDGE, DEEPSPEED, TRAINER

from .comparison import compare
from .sizes import REAL, TINY

SUITES = {"megatron": BRIDGE, "deepspeed": DEEPSPEED, "trainer": TRAINER}
_ROUNDS = {"real": 6, "tiny": 18}


def jobs_of(framework: str) -> ModuleType:
    """It loads the stack, which must be on the path."""
    if framework == "deepspeed":
        hide_what_needs_a_gpu()
    SUITES[framework].load()
    return importlib.import_module(f"{__package__}.{framework}")


def _keep_freed_memory() -> None:
    """As a GPU's allocator does. Otherwise page faults are much of a step, and of its noise."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=SUITES)
    parser.add_argument("size", choices=_ROUNDS)
    parser.add_argument("--rounds", type=int, help=f"default: {_ROUNDS}")
    given = parser.parse_args()
    _keep_freed_memory()
    module, is_real, rows = jobs_of(given.framework), given.size == "real", []
    for name, build in (module.AT_A_REAL_SIZE if is_real else module.JOBS).items():
        job = functools.partial(build, REAL if is_real else TINY)
        rows.append({"job": name, **compare(job, given.rounds or _ROUNDS[given.size], not is_real)})
        print(name, rows[-1]["unpatched_seconds"], rows[-1]["cpu"], flush=True)
    packages = FRAMEWORKS if given.framework == "megatron" else ("torch", "transformers")
    own = ["deepspeed"] * (given.framework == "deepspeed")
    save(f"cost/{given.framework}_{given.size}", rows, (*packages, *own))


if __name__ == "__main__":
    main()
