"""The method, against whole tensors: however they are cut, and however wrong."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mcore_gradfix.diff import sketch
from mcore_gradfix.diff.tensors import Tensor
from mcore_gradfix.patching.framework import LocalParameter
from mcore_gradfix.record.fingerprint import addressed, fingerprint

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def part(weights, gradient, start=0):
    held = LocalParameter("w", weights, True, gradient, start)
    return fingerprint(held, addressed(held))


def whole(weights, gradient):
    return sketch.Sketch.of(part(weights, gradient).values)


def draw(seed, size, is_constant=False):
    weights, gradient, noise = torch.randn(3, size, generator=torch.Generator().manual_seed(seed))
    return torch.ones(size) if is_constant else weights, gradient, noise


@seeded
@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_shards_ranges_and_replicas_in_any_order_give_the_whole(
    seed, shards, ranges, replicas, is_constant
):
    weights, gradient, noise = draw(seed, 600, is_constant)
    parts = []
    for elements in noise.argsort().chunk(shards):
        cuts = [len(elements) * n // ranges for n in range(ranges + 1)]
        for start, stop in itertools.pairwise(cuts):
            parts += [part(weights[elements], gradient[elements][start:stop], start)] * replicas
    tensor = Tensor("w", [[*enumerate(parts)]])
    assert not tensor.has_gap
    assert tensor.distinct_weights == (part(weights, gradient).digest, 600)
    assert sketch.error(tensor.total, whole(weights, gradient)) < 1e-5


def test_a_range_that_no_rank_holds_is_a_gap():
    weights, gradient, _ = draw(0, 30)
    parts = [part(weights, gradient[start : start + 10], start) for start in (0, 20)]
    assert Tensor("w", [[*enumerate(parts)]]).has_gap


@seeded
@given(st.integers(0, 999), st.sampled_from([1e-3, 0.05, 0.5]), st.sampled_from([500, 150_000]))
def test_the_error_is_estimated_within_a_third(seed, size_of_error, size):
    weights, gradient, noise = draw(seed, size)
    true = size_of_error * float(noise.norm() / gradient.norm())
    found = whole(weights, gradient + size_of_error * noise)
    assert sketch.error(found, whole(weights, gradient)) == pytest.approx(true, rel=1 / 3)


@seeded
@given(st.integers(0, 999), st.sampled_from([1e-3, 0.05]))
def test_with_constant_weights_an_error_that_sums_to_zero_shows_within_a_factor_of_five(seed, size):
    weights, gradient, noise = draw(seed, 500, is_constant=True)
    found = whole(weights, gradient + size * (noise - noise.mean()))
    assert size / 5 < sketch.error(found, whole(weights, gradient)) < 5 * size


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("factor", [1.1, 1 / 64, -2])
def test_a_factor_is_exact(factor, is_constant):
    weights, gradient, _ = draw(0, 500, is_constant)
    found, reference = whole(weights, factor * gradient), whole(weights, gradient)
    assert sketch.ratio(found, reference) == pytest.approx(abs(factor), rel=1e-6)
    assert sketch.error(found, reference.scaled(factor)) < 1e-5


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(0, 9999))
def test_noise_on_a_constants_gradient_is_never_taken_for_the_opposite_sign(seed):
    weights, gradient, noise = draw(seed, 64, is_constant=True)
    found = whole(weights, gradient + 0.3 * noise)
    assert sketch.distance(found, whole(weights, gradient)).factor > 0


def test_a_gradients_mean_does_not_swamp_its_buckets():
    weights, gradient, _ = draw(0, 1_000_000)
    found = whole(weights, gradient + 1)
    assert torch.tensor(found.buckets).norm() == pytest.approx(found.norm, rel=1 / 3)
