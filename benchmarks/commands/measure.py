"""Check each job on the stack that is on the path."""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import stacks
from mcore_gradfix import cpu, harness
from mcore_gradfix.check import check_command
from mcore_gradfix.rigs.model_folders import write_model_folder

from .. import results
from ..checks import verdict_of
from .plan import FAMILIES, STACKS, Job, jobs
from .show import verdicts


def command(job: Job, folder: Path) -> str:
    model_type = FAMILIES[job.family][0]
    model = write_model_folder(folder, model_type)
    # Among text models, a teacher has a larger vocabulary, unless its top tokens are compared.
    is_text = job.family in ("text", "MoE") and "topk" not in job.option
    wider: dict[str, Any] = {"vocab_size": 152064} if is_text else {}
    teacher = write_model_folder(folder / "teacher", model_type, **wider)
    words = job.words.format(teacher=teacher)
    return f"NPROC_PER_NODE={job.ranks} {words} --model {model} --dataset team/samples"


def judge(job: Job, folder: Path) -> dict[str, Any]:
    return verdict_of(lambda: check_command(command(job, folder), gradients_only=True))


def judge_afresh(job: Job, folder: Path) -> dict[str, Any]:
    """For a variable that the frameworks read as they are imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(judge, job, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=STACKS)
    parser.add_argument("--missing", action="store_true", help="keep the verdicts that are saved")
    options = parser.parse_args()
    stack = options.stack
    stacks.require(stacks.pinned_in(stack))
    cpu.preload(*harness.STACK, "mcore_gradfix.check.trainers.ms_swift.plan")
    found = verdicts(stack) if options.missing else {}
    with tempfile.TemporaryDirectory() as folder:
        for job in [job for job in jobs() if job.name not in found]:
            found[job.name] = (judge_afresh if job.has_a_variable else judge)(job, Path(folder))
            print(job.name, json.dumps(found[job.name])[:400], flush=True)
    results.save(f"commands/{stack}", found, (*results.FRAMEWORKS, "ms-swift", "transformers"))


if __name__ == "__main__":
    main()
