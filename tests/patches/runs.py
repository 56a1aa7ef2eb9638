"""Shorthands for the harness, in tests of the patches."""

import pytest

from mcore_gradfix.harness.jobs import run_on_layout, unpatched_reference
from mcore_gradfix.harness.runs import run_step
from mcore_gradfix.harness.trainer import Trainer

unpatched, one_rank = run_on_layout, unpatched_reference


def patched(job, layout, **options):
    return run_on_layout(job, layout, {"strict": True, **options})


def run_with(job, layout, take_step):
    """`take_step(build_trainer)` decides when the trainer is built and when `apply()` comes."""
    reference = one_rank(job)

    def step():
        return take_step(lambda: Trainer(job, layout, reference.weights))

    return run_step(step, layout.world_size, reference, None)


def full(*values, **options):
    """Parameters that only `make matrix` runs."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


def spot(*values, **options):
    """Parameters that `make test` runs on every stack."""
    return pytest.param(*values, marks=pytest.mark.spot, **options)


def endings(names, parts):
    """The last `parts` dotted parts of each name, without PEFT's adapter name."""
    return {".".join(name.replace(".default.", ".").split(".")[-parts:]) for name in names}
