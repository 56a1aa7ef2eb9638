"""Megatron's real sparse attention under its schedule, against one call on the whole batch."""

import functools

import pytest

import mcore_gradfix
from mcore_gradfix.check.difference import Difference
from mcore_gradfix.check.layout import Layout
from mcore_gradfix.check.step import Trainer
from mcore_gradfix.cpu import run_ranks
from rigs.dsa import BATCH, LENGTH, dsa_job, in_one_call
from tests.support import older_than


@pytest.mark.parametrize(
    ("layout", "per_token", "factor"),
    [
        (Layout(), False, 2),
        (Layout(2, sp=True), False, 4),
        (Layout(dp=2), True, 2 / (LENGTH * BATCH)),
    ],
    ids=["two micro-batches", "and SP", "per-token loss"],
)
def test_the_indexers_gradient(layout, per_token, factor):
    ((weights, expected),) = run_ranks(in_one_call, 1)
    job = dsa_job(per_token)

    def work(patched):
        if patched:
            mcore_gradfix.apply(strict=True)
        return Trainer(job, layout, weights).step().grads

    for patched in (False, True):
        scale = factor if older_than("megatron-core", "0.19") and not patched else 1
        for grads in run_ranks(functools.partial(work, patched), layout.world_size):
            for name, grad in expected.items():
                assert grad.any()
                assert not Difference.between(grads[name], scale * grad).is_off, (patched, name)
