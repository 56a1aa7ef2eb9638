"""Which seeds run on which stack. It imports no framework."""

import importlib
from collections.abc import Callable

import stacks

from .verdict import Job

SEEDS = {
    stacks.BASE: range(100),
    "bridge-1.6.5-mcore-0.19.2": range(100, 130),
    "deepspeed-0.14.2": range(50),
    "deepspeed-0.17.6": range(50, 90),
    "deepspeed-0.18.5": range(90, 130),
    "deepspeed-0.20.4": range(130, 190),
}


def generator(stack: str) -> Callable[[int], Job]:
    """It loads the stack, which must be on the path, so that no rank has to."""
    from mcore_gradfix import cpu, harness
    from mcore_gradfix.cpu.deepspeed import preload_deepspeed

    stacks.require(pins := stacks.pinned_in(stack))
    if "deepspeed" not in pins:
        cpu.preload(*harness.STACK)
        from .megatron import job_from

        return job_from
    preload_deepspeed()
    importlib.import_module("transformers.trainer")
    from . import deepspeed

    return deepspeed.job_from
