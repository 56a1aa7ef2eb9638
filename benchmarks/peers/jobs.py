"""A case as a real Megatron job, and whether its fault is there."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

import mcore_gradfix
from mcore_gradfix.check import Layout
from mcore_gradfix.compare.comparison import compare
from mcore_gradfix.compare.difference import worst
from mcore_gradfix.compare.step import Step
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.trainer import Job, Trainer
from rigs.tiny import tiny_config

from .cases import Case, Setup

STEPS = 3
TIMEOUT = 300.0
_BF16_WITH_DROPOUT = {"bf16": True, "hidden_dropout": 0.1, "attention_dropout": 0.1}


@functools.cache
def _job(setup: Setup) -> Job:
    config = tiny_config(setup.model_type)
    batches = Batches(config.get_text_config().vocab_size, setup.packed, setup.layout)
    overrides: dict[str, Any] = {
        **setup.config,
        **(_BF16_WITH_DROPOUT if setup.bf16_with_dropout else {}),
    }
    job = language_model_job(config, setup.lora, batches=batches, **overrides)
    return dataclasses.replace(job, distributed_optimizer=setup.distributed_optimizer)


@functools.cache
def reference(setup: Setup) -> Step:
    """The first step on one rank, with every patch."""

    def work() -> Step:
        mcore_gradfix.apply(strict=True)
        return Trainer(_job(setup), Layout(), weights=None).step()

    return run_ranks(work, 1, timeout=TIMEOUT)[0]


def start(case: Case, one_rank: Step, **options: Any) -> Trainer:
    """On a rank. `options` go to `apply()`."""
    mcore_gradfix.apply(skip=case.skip, **options)
    trainer = Trainer(_job(case.setup), case.setup.layout, one_rank.weights)
    if case.flips_a_bit:
        flip_a_bit(trainer.model)
    return trainer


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
