"""The time, memory and bytes of one watched step, for `record`, msprobe and `save_grads`.

All run in the same processes on the same Megatron model, in turn with the hash check.

The weights are bf16 and the gradients fp32, and there is no forward pass or update. msprobe is
timed on the reduced gradients only, though it normally logs the unreduced ones too. With
`save_grads`, rank 0 writes everything, and on a device it would also copy it all to the host.
"""

import functools
import gc
import itertools
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import mcore_gradfix
from mcore_gradfix import cpu, harness
from mcore_gradfix.harness.output import silence

from ..cost.guard import hash_check_seconds
from ..cost.options import repeats
from ..cost.pairs import in_turns
from ..results import save, spread
from . import monitor, saved_grads
from .cost import start
from .jobs import LARGE, SMALL, Job, step_without_update
from .probe import bytes_in, memory

Step = Callable[[], object]
_HASH_CHECK = "hash check"


def _record(folder: Path, _: Any, optimizer: Any) -> Step:
    start(folder)
    return lambda: step_without_update(optimizer)


def _msprobe(ops: tuple[str, ...], folder: Path, ddp: Any, optimizer: Any) -> Step:
    """Of the reduced gradients only. In a whole step it logs the unreduced ones as well."""
    optimizer.step = mock.Mock()  # the update is left out, as for the others
    monitor.attach(folder, ddp, optimizer, ops)
    step: Step = vars(optimizer).pop("step")
    return step


def _save_grads(folder: Path, ddp: Any, _: Any) -> Step:
    from megatron.core import parallel_state

    gradients = {name: each.main_grad for name, each in ddp.module.named_parameters()}
    return lambda: saved_grads.save(folder, gradients, parallel_state)


TOOLS: dict[str, Callable[[Path, Any, Any], Step]] = {
    "record": _record,
    "msprobe": functools.partial(_msprobe, monitor.STATISTICS),
    "msprobe-norm": functools.partial(_msprobe, ("norm",)),
    "save_grads": _save_grads,
}


def measure(job: Job, root: Path, count: int) -> dict[str, Any]:
    mcore_gradfix.apply()
    ddp, optimizer = job.build()
    numbers = itertools.count()

    def seconds(tool: str) -> float:
        step = TOOLS[tool](root / f"{tool}-{next(numbers)}", ddp, optimizer)
        gc.collect()
        with torch._C.DisableTorchFunction():  # the CPU stack's, as for the hash check
            begin = time.process_time()
            step()
            return time.process_time() - begin

    peaks = {tool: memory(make(root / tool, ddp, optimizer))[0] for tool, make in TOOLS.items()}
    arms: dict[str, Callable[[], float]] = {t: functools.partial(seconds, t) for t in TOOLS}
    samples = in_turns({_HASH_CHECK: lambda: hash_check_seconds(ddp), **arms}, count)
    hashes = samples.pop(_HASH_CHECK)
    return {
        "parameters": sum(each.numel() for each in ddp.parameters()),
        "tools": {
            tool: {
                "time": spread(a / b for a, b in zip(each, hashes, strict=True)),
                "peak_bytes": peaks[tool],
            }
            for tool, each in samples.items()
        },
    }


def _row(job: Job, count: int) -> dict[str, Any]:
    ranks = job.layout.world_size
    with tempfile.TemporaryDirectory() as name, silence(errors_too=True):
        root = Path(name)
        found = cpu.run_ranks(functools.partial(measure, job, root, count), ranks, timeout=600)[0]
        if not monitor.logged(root / "msprobe"):
            raise RuntimeError("msprobe logged no gradient")
        for tool, figures in found["tools"].items():
            figures["file_bytes"] = bytes_in(root / tool) // ranks
    return {"job": str(job), **found}


def main() -> None:
    count = repeats(__doc__, usual=3, quick=1)
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    cpu.preload(*harness.MEGATRON, monitor.MODULE)
    saved_grads.compiled()
    rows = [_row(Job(shape, "bf16"), count) for shape in (SMALL, LARGE)]
    packages = ("torch", "megatron-core", monitor.PACKAGE)
    save("record/peers_cost", {"repeats": count, "rows": rows}, packages)


if __name__ == "__main__":
    main()
