"""Whole models, packed and under context parallelism, against one sequence at a time on a rank."""

import functools

import pytest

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
FAMILIES = {"attention": ATTENTION, "gated delta net": GATED_DELTA_NET}


def cases():
    for ranks in (1, 2):
        for case in ATTENTION:  # Transformer Engine's release matters to these
            yield pytest.param(ranks, "attention", case, marks=pytest.mark.spot)
        # Before 0.18, megatron-core's gated delta net has no context parallelism.
        if ranks == 1 or not older_than("megatron-core", "0.18"):
            yield from ((ranks, "gated delta net", case) for case in GATED_DELTA_NET)


@functools.cache
def expected(family):
    """From unfused attention, unfused rotation and Megatron's own gated delta rule."""
    names = dict.fromkeys(name for name, _ in FAMILIES[family].values())
    return models.on_ranks(
        1, lambda: {n: models.loss_and_gradients(n, deterministic_mode=True) for n in names}
    )


@functools.cache
def found(ranks, family):
    def work():
        return {
            (case, packed): models.loss_and_gradients(name, packed, **options)
            for case, (name, options) in FAMILIES[family].items()
            for packed in (False, True)
        }

    return models.on_ranks(ranks, work)


@pytest.mark.parametrize("packed", [False, True], ids=["one at a time", "packed"])
@pytest.mark.parametrize(("ranks", "family", "case"), list(cases()))
def test_loss_and_gradients(ranks, family, case, packed):
    name, _ = FAMILIES[family][case]
    assert models.largest_error(found(ranks, family)[case, packed], expected(family)[name]) < 1e-4
