"""Whole models, packed and under context parallelism, against one sequence at a time on a rank."""

import functools

import pytest

from mcore_gradfix.cpu import run_ranks
from tests.cpu import models

NAMES = ("gpt", "qwen3", "deepseek_v3")


@functools.cache
def results(ranks, packed):
    def work():
        models.join_context_parallel_group()
        return {name: models.loss_and_gradients(name, packed) for name in NAMES}

    return run_ranks(work, ranks, timeout=60)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("ranks", "packed"), [(1, True), (2, False), (2, True)])
def test_loss_and_gradients(name, ranks, packed):
    error = models.largest_error(results(ranks, packed)[name], results(1, False)[name])
    assert error < 1e-4
