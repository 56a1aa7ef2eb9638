"""Which seeds run on which stack. It imports no framework."""

import importlib

import stacks

from .verdict import Job

_OPTIMIZERS = 1000
"""A seed from here on draws an optimizer, its precision, its groups and a resume."""
SEEDS = {
    "gradients": {
        stacks.BASE: range(100),
        "bridge-1.6.5-mcore-0.19.2": range(100, 130),
        "deepspeed-0.14.2": range(50),
        "deepspeed-0.17.6": range(50, 90),
        "deepspeed-0.18.5": range(90, 130),
        "deepspeed-0.20.4": range(130, 190),
    },
    "optimizers": {
        "bridge-1.6.5-mcore-0.19.2": range(1000, 1024),
        "mcore-0.21.0": range(1024, 1044),
        "deepspeed-0.14.2": range(1000, 1040),
        "deepspeed-0.17.6": range(1040, 1080),
        "deepspeed-0.18.5": range(1080, 1120),
        "deepspeed-0.20.4": range(1120, 1180),
    },
}
PARTS = [(kind, stack) for kind, by_stack in SEEDS.items() for stack in by_stack]


def job_on(stack: str, seed: int) -> Job:
    """It loads the stack, which must be on the path, so that no rank has to."""
    from mcore_gradfix import cpu, harness
    from mcore_gradfix.cpu.deepspeed import preload_deepspeed

    stacks.require(pins := stacks.pinned_in(stack))
    if "deepspeed" in pins:
        preload_deepspeed()
        importlib.import_module("transformers.trainer")
    elif seed < _OPTIMIZERS:
        cpu.preload(*harness.STACK)
    else:
        cpu.preload("megatron.training.training", "megatron.core.tokenizers.text")
    name = ("deepspeed" if "deepspeed" in pins else "megatron") + "_optimizers" * (
        seed >= _OPTIMIZERS
    )
    job: Job = importlib.import_module(f"{__package__}.{name}").job_from(seed)
    return job
