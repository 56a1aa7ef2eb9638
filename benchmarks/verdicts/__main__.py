"""Judge sound pairs of runs, and runs with a fault planted in each tensor in turn."""

import argparse
import functools
import logging
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mcore_gradfix.harness.output import silence

from ..results import save
from .jobs import ACCUMULATED, EAGER, SPLIT, Job
from .measure import mutated, sound_pair

_MODELS = [(model, lora) for model in ("SmolLM2", "tiny") for lora in (False, True)]
_BATCHES = {"bf16": 5, "fp32": 1}


def _of_job(job: Job, root: Path, plants: bool) -> tuple[list[Any], list[Any]]:
    with silence(errors_too=True):
        ways = (EAGER, SPLIT, ACCUMULATED)[: 3 if plants else 2]
        sound = [sound_pair(job, way, root) for way in ways]
        floors = [False, True][: (1 + (job.dtype != "fp32")) * plants]
        faults = [row for has_floor in floors for row in mutated(job, has_floor, root)]
    print(job, job.batch, [each["with_floor"] for each in sound], flush=True)
    return sound, faults


def _run(root: Path, first: int, job: Job) -> tuple[list[Any], list[Any]]:
    return _of_job(job, root, plants=job.batch == first)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the recordings, to use again")
    # The limits were chosen on the batches below 20.
    parser.add_argument("--first-batch", type=int, default=20)
    arguments = parser.parse_args()
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    jobs = [
        Job(model, lora, dtype, arguments.first_batch + batch)
        for batch in range(max(_BATCHES.values()))
        for model, lora in _MODELS
        for dtype, count in _BATCHES.items()
        if batch < count
    ]
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        run = functools.partial(_run, arguments.keep or Path(folder), arguments.first_batch)
        sound, faults = (
            [row for rows in each for row in rows]
            for each in zip(*pool.map(run, jobs), strict=True)
        )
    save("verdicts", {"sound": sound, "faults": faults}, ("torch", "transformers", "peft"))


if __name__ == "__main__":
    main()
