"""Whole models, packed and under context parallelism, against one sequence at a time on a rank."""

import functools

import pytest

from mcore_gradfix.cpu import run_ranks
from tests.cpu import models
from tests.support import older_than

FUSED_ROPE = {"apply_rope_fusion": True}
ATTENTION = {
    "gpt": ("gpt", {}),
    "gpt, fused rope": ("gpt", FUSED_ROPE),
    "qwen3": ("qwen3", {}),
    "qwen3, fused rope": ("qwen3", FUSED_ROPE),
    "deepseek_v3": ("deepseek_v3", {}),
}
GATED_DELTA_NET = {
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen4_exp": ("qwen4_exp", {"cp_comm_type": "all_gather"}),
}
ON_ONE_RANK = ATTENTION | GATED_DELTA_NET
# Before 0.18, megatron-core's gated delta net has no context parallelism.
ON_TWO_RANKS = ATTENTION if older_than("megatron-core", "0.18") else ON_ONE_RANK


def on_ranks(ranks, cases, **options):
    def work():
        models.join_context_parallel_group()
        return {
            case: models.loss_and_gradients(name, **own, **options)
            for case, (name, own) in cases.items()
        }

    return run_ranks(work, ranks, timeout=60)[0]


@functools.cache
def expected():
    """From unfused attention, unfused rotation and Megatron's own gated delta rule."""
    plain = {name: (name, {}) for name, _ in ON_ONE_RANK.values()}
    return on_ranks(1, plain, deterministic_mode=True)


@functools.cache
def found(ranks, packed):
    return on_ranks(ranks, ON_ONE_RANK if ranks == 1 else ON_TWO_RANKS, packed=packed)


@pytest.mark.parametrize("packed", [False, True], ids=["one at a time", "packed"])
@pytest.mark.parametrize(
    ("ranks", "case"), [*((1, c) for c in ON_ONE_RANK), *((2, c) for c in ON_TWO_RANKS)]
)
def test_loss_and_gradients(ranks, case, packed):
    name, _ = ON_ONE_RANK[case]
    assert models.largest_error(found(ranks, packed)[case], expected()[name]) < 1e-4
