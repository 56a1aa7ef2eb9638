"""What a recorded step adds, against Megatron's `check_param_hashes_across_dp_replicas`.

Both run in the same processes, on the same model, in turn, and count in CPU time.
"""

import functools
import gc
import json
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

import mcore_gradfix
from mcore_gradfix import cpu, harness
from mcore_gradfix.diff import diff
from mcore_gradfix.record import file, fingerprint

from ..cost.guard import hash_check_seconds
from ..cost.options import repeats
from ..results import save, spread
from .jobs import JOBS, Job, forward, step_without_update
from .probe import Probe, memory

_STEPS = 3


def start(folder: Path, steps: int = 1) -> None:
    mcore_gradfix.apply(record=folder, record_steps=steps)
    dist.barrier()  # or one rank's file would look like an earlier recording to the other


def measure(job: Job, root: Path, count: int) -> dict[str, Any]:
    probe = Probe()
    mcore_gradfix.apply()
    ddp, optimizer = job.build()
    step = functools.partial(step_without_update, optimizer)

    start(root / "kept", _STEPS)
    in_forward = probe.seconds(lambda: forward(ddp))
    kept = memory(step)[1]
    later = [probe.seconds(step) + in_forward for _ in range(1, _STEPS)]
    afterwards = probe.calls(lambda: forward(ddp)) + probe.calls(optimizer.step)

    start(root / "memory")
    peak = memory(step)[0]
    start(root / "memory with a device's chunks")
    with mock.patch.object(fingerprint, "_CHUNK_ON_CPU", fingerprint._CHUNK_ON_DEVICE):
        peak_as_on_a_device = memory(step)[0]

    hashes, ratios = [], []
    for repeat in range(count):
        gc.collect()
        hashes.append(hash_check_seconds(ddp))
        start(root / f"one step {repeat}")
        ratios.append((probe.seconds(step) + in_forward) / hashes[-1])

    parameters, hash_seconds = [*ddp.parameters()], statistics.median(hashes)
    dist.barrier()
    written = file.rank_files(root / "one step 0")[dist.get_rank()]
    update = json.loads(written.read_text().splitlines()[1])
    return {
        "parameters": sum(p.numel() for p in parameters),
        "tensors": len(parameters),
        "hash_seconds": hash_seconds,
        "first": spread(ratios),
        "later": statistics.mean(later) / hash_seconds,
        "forward_hooks": in_forward / hash_seconds,
        "afterwards": sum(afterwards) / hash_seconds,
        "calls_afterwards": len(afterwards),
        "peak_bytes": peak,
        "peak_bytes_with_device_chunks": peak_as_on_a_device,
        "kept_bytes": kept,
        # An address, and the fp32 weight.
        "copy_bytes": 5 * sum(part[4] - part[3] for part in update["parts"]),
        "file_bytes": written.stat().st_size,
        "tensors_in_file": len(update["parts"]),
    }


def _row(job: Job, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        work = functools.partial(measure, job, root, count)
        ranks = cpu.run_ranks(work, job.layout.world_size, timeout=600)
        report = diff(root / "one step 0", root / "memory")
    if not report.ok or report.unjudged or len(report.tensors) != ranks[0]["tensors"]:
        raise RuntimeError(f"the recordings do not hold the whole model: {report}")
    slowest = max(ranks, key=lambda each: each["first"]["median"])
    most = {
        key: max(each[key] for each in ranks)
        for key in slowest
        if key.startswith(("peak", "kept", "copy"))
    }
    return {"job": str(job), **slowest, **most}


def main() -> None:
    count = repeats(__doc__, usual=3, quick=1)
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    cpu.preload(*harness.MEGATRON)
    rows = []
    for job in JOBS:
        rows.append(row := _row(job, count))
        print(f"{job}, {row['parameters']:,} parameters: {row['first']['median']:.2f}", flush=True)
        figures = {"repeats": count, "steps_kept_for": _STEPS, "jobs": len(JOBS), "rows": rows}
        save("record/cost", figures, ("torch", "megatron-core"))


if __name__ == "__main__":
    main()
