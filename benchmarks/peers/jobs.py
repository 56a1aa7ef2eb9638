"""A case as a real Megatron job, and whether its fault is there."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from mcore_gradfix.compare.comparison import compare
from mcore_gradfix.compare.difference import worst
from mcore_gradfix.compare.step import Step
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.jobs import run_on_one_rank
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.rigs.models import ALL_MODELS

from .cases import Case, Setup

T = TypeVar("T")

STEPS = 3
TIMEOUT = 300.0
_BF16_WITH_DROPOUT: dict[str, Any] = {"bf16": True, "hidden_dropout": 0.1, "attention_dropout": 0.1}


@functools.cache
def _job(setup: Setup) -> Job:
    model = ALL_MODELS[setup.model]
    batches = Batches(model.hf_config().get_text_config().vocab_size, setup.packed, setup.layout)
    overrides = _BF16_WITH_DROPOUT if setup.bf16_with_dropout else {}
    job = model.job(setup.lora, batches=batches, **overrides)
    return dataclasses.replace(job, distributed_optimizer=setup.distributed_optimizer)


@functools.cache
def reference(setup: Setup) -> Step:
    """The first step on one rank, with every patch."""
    return run_on_one_rank(_job(setup), {"strict": True})


def on_each_rank(
    case: Case, one_rank: Step, work: Callable[[Trainer], T], **options: Any
) -> list[T]:
    """From `one_rank`'s weights. `options` go to `apply()`."""
    layout = case.setup.layout

    def start() -> T:
        trainer = Trainer(_job(case.setup), layout, one_rank.weights)
        if case.flips_a_bit:
            flip_a_bit(trainer.model)
        return work(trainer)

    return run_patched(start, layout.world_size, {"skip": case.skip, **options}, timeout=TIMEOUT)


def flip_a_bit(model: torch.nn.Module) -> None:
    """The sign of the middle element of the last parameter, on the last rank."""
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        values = [*model.parameters()][-1].data.view(-1)
        values[len(values) // 2].neg_()


def error_against_one_rank(case: Case, first_steps: Sequence[Step]) -> float | None:
    """The worst relative error of a gradient or of their norm. A job must be what it is said to."""
    if case.setup.bf16_with_dropout:  # each layout drops other units
        return None
    found = compare(first_steps, reference(case.setup))
    furthest = worst((found.grad_norm, *found.grads.values()))
    if furthest.is_off != bool(case.fault):
        raise RuntimeError(f"{case} has an error of {furthest.error:g} against one rank")
    return furthest.error
