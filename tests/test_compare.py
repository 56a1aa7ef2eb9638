"""The comparison that every proof relies on must be able to fail."""

import dataclasses

import pytest
import torch

from mcore_gradfix.compare.comparison import compare, drifted
from mcore_gradfix.compare.difference import Difference
from mcore_gradfix.compare.shards import shard_of
from mcore_gradfix.compare.step import Step

WHOLE = torch.arange(1.0, 9.0).view(4, 2)
REFERENCE = Step(0, 1.0, 1.0, {"sharded": WHOLE, "replicated": WHOLE}, {})


def ranks(**on_rank_1):
    return [
        dataclasses.replace(REFERENCE, rank=rank, grads={"sharded": part, **grads})
        for rank, part, grads in (
            (0, WHOLE[:2], {"replicated": WHOLE}),
            (1, WHOLE[2:], {"replicated": WHOLE, **on_rank_1}),
        )
    ]


def test_matching_shards_and_replicas_are_right():
    assert not compare(ranks(), REFERENCE).wrong_grads


@pytest.mark.parametrize(
    ("name", "grad"),
    [
        ("replicated", WHOLE * 1.0002),
        ("replicated", -WHOLE),
        ("replicated", WHOLE.flip(0)),
        ("replicated", WHOLE * float("nan")),
        ("sharded", WHOLE[:2]),
    ],
    ids=["slightly large", "negated", "the same norm", "NaN", "another rank's shard"],
)
def test_one_wrong_rank_is_enough(name, grad):
    assert list(compare(ranks(**{name: grad}), REFERENCE).wrong_grads) == [name]


def test_a_gradient_that_no_rank_has_is_an_error():
    reference = dataclasses.replace(REFERENCE, grads={**REFERENCE.grads, "lost": WHOLE})
    with pytest.raises(ValueError, match="no rank has a gradient for lost"):
        compare(ranks(), reference)


def test_a_gradient_that_the_reference_lacks_is_an_error():
    with pytest.raises(ValueError, match="the reference has no gradient for extra"):
        compare(ranks(extra=WHOLE), REFERENCE)


def test_replicas_must_be_equal_and_shards_need_not_be():
    weights = [rank.grads for rank in ranks()] * 2
    assert not drifted(weights, REFERENCE.grads)
    weights[3] = {"sharded": WHOLE[2:] * 1.000001, "replicated": WHOLE}
    assert drifted(weights, REFERENCE.grads) == {"sharded"}


def test_a_multiple_is_told_from_a_partial_gradient():
    assert Difference.between(2 * WHOLE, WHOLE).is_a_multiple
    assert not Difference.between(WHOLE.tril(), WHOLE).is_a_multiple


def test_anything_is_off_against_zero():
    assert Difference.between(1e-9 * WHOLE, 0 * WHOLE).is_off


def test_a_shape_that_is_no_shard_is_an_error():
    with pytest.raises(ValueError, match=r"w is \[3, 2\], which is no shard of \[4, 2\]"):
        shard_of(WHOLE, "w", torch.Size([3, 2]), 0)
