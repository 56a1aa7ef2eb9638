"""A step of four micro-batches, patched over unpatched, on the DeepSpeed that is on the path."""

import functools
import importlib
from typing import Any

from benchmarks.results import save
from mcore_gradfix.cpu.deepspeed import hide_what_needs_a_gpu, preload_deepspeed
from mcore_gradfix.rigs.accumulation import job_of

from .comparison import MOST_ROUNDS, compare
from .options import repeats
from .turns import Step

JOBS = {
    "ZeRO-0, fp16": "fp16",
    "ZeRO-1, bf16": "zero1 bf16",
    "ZeRO-2, bf16": "zero2 bf16",
    "ZeRO-2, bf16, offload": "zero2 offload bf16",
    "ZeRO-3, bf16": "zero3 bf16",
}


def build(words: str) -> Step:
    from mcore_gradfix.harness.deepspeed.training import Training

    training = Training(job_of(f"{words} qwen3"), threshold=1.0)
    engine = training.engine(training.job.micro_batches)

    def step() -> None:
        for place in training.places(0):
            engine.backward(training.subject.loss(engine, training.model, place))
            engine.step()

    return step


def main() -> None:
    rounds = repeats(__doc__, usual=MOST_ROUNDS, quick=6)
    hide_what_needs_a_gpu()
    preload_deepspeed()
    importlib.import_module("transformers.models.qwen3.modeling_qwen3")
    rows: list[dict[str, Any]] = [
        {"job": f"DeepSpeed, {name}", "layers": 1}
        | compare(functools.partial(build, words), rounds)
        for name, words in JOBS.items()
    ]
    save("cost/deepspeed", rows, ("torch", "deepspeed"))


if __name__ == "__main__":
    main()
