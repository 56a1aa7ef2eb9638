"""A step of LoRA on Megatron-Bridge, patched over unpatched."""

import dataclasses
import functools

from benchmarks.results import save
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.suites import MEGATRON_BRIDGE

from .comparison import MOST_ROUNDS, compare
from .options import repeats
from .turns import Step

JOBS = {
    "Megatron-Bridge, LoRA, TP=2": ("qwen3", Layout(tp=2, sp=True)),
    "Megatron-Bridge, LoRA on experts, EP=2": ("qwen3_moe", Layout(dp=2, ep=2)),
}


def build(model_type: str, layout: Layout) -> Step:
    from mcore_gradfix.rigs.megatron_bridge import adapted_job

    from .stepper import Stepper

    job = adapted_job(model_type)
    job = dataclasses.replace(job, distributed_optimizer=True, micro_batches=layout.dp)
    return Stepper(job, layout, weights=None).train


def main() -> None:
    rounds = repeats(__doc__, usual=MOST_ROUNDS, quick=6)
    MEGATRON_BRIDGE.load()
    rows = [
        {"job": name, "layers": 2} | compare(functools.partial(build, *job), rounds)
        for name, job in JOBS.items()
    ]
    save("cost/megatron_bridge", rows, ("torch", "megatron-core", "megatron-bridge"))


if __name__ == "__main__":
    main()
