"""Run a job on a layout, with or without the patches, against one rank."""

import functools
from dataclasses import dataclass

import torch

import mcore_gradfix
from mcore_gradfix.check.step import Trainer
from mcore_gradfix.cpu import run_ranks
from rigs.compare import Comparison, compare, run_on_one_rank

one_rank = functools.cache(run_on_one_rank)


@dataclass
class Run:
    steps: list
    status: dict
    comparison: Comparison

    @property
    def wrong(self):
        """The gradients that are off on any rank. The loss never may be."""
        assert not self.comparison.loss.is_off
        return self.comparison.wrong_grads

    def is_identical_to(self, other, norm=False):
        """The gradient norm has faults and a patch of its own, so it counts only if asked for."""
        return all(
            ours.loss == theirs.loss
            and (ours.grad_norm == theirs.grad_norm or not norm)
            and all(torch.equal(grad, theirs.grads[name]) for name, grad in ours.grads.items())
            for ours, theirs in zip(self.steps, other.steps, strict=True)
        )


def run_with(job, layout, take_step, idle=None):
    """`take_step(build_trainer)` decides when the trainer is built and when `apply()` comes."""
    reference = one_rank(job)

    def work():
        return take_step(lambda: Trainer(job, layout, reference.weights)), mcore_gradfix.status()

    steps, statuses = zip(*run_ranks(work, layout.world_size, idle=idle), strict=True)
    return Run(steps, statuses[0], compare(steps, reference))


def unpatched(job, layout):
    return run_with(job, layout, lambda build: build().step())


def patched(job, layout, **options):
    def take_step(build):
        mcore_gradfix.apply(**{"strict": True, **options})
        return build().step()

    return run_with(job, layout, take_step)


def endings(names, parts):
    """The last `parts` dotted parts of each name, without PEFT's adapter name."""
    return {".".join(name.replace(".default.", ".").split(".")[-parts:]) for name in names}
