"""In bf16: what rounding can do is named as not judged, and a fault of the same size is found."""

import functools

import pytest
import torch
from torch import nn

from mcore_gradfix.diff import diff

from .support import record, unjudged, wrong

NAMES = [*(f"dense{n}" for n in range(10)), "experts"]


def job(seed, noise, **changes):
    """Each gradient is known, plus `noise` times its norm in a direction that `seed` decides."""
    model = nn.Module()
    torch.manual_seed(0)
    for name in NAMES:
        model.register_parameter(name, nn.Parameter(torch.randn(4096).bfloat16()))
    grads = {name: torch.randn(4096) for name in NAMES}
    torch.manual_seed(seed)
    model.forward = lambda: torch.zeros(())
    model()
    for name, grad in grads.items():
        factor, turn = changes.get(name, (1, noise))
        model.get_parameter(name).grad = (factor * grad + turn * torch.randn(4096)).bfloat16()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.fixture
def against_exact(tmp_path):
    def compare(noise, **changes):
        other = functools.partial(job, 1, noise, **changes)
        return diff(record(tmp_path / "a", lambda: job(0, 0)), record(tmp_path / "b", other))

    return compare


def test_in_a_noisy_model_an_outlier_is_set_aside_but_no_factor_and_no_large_error(against_exact):
    report = against_exact(0.04, dense0=(1, 0.18), dense1=(1.1, 0.04), dense2=(1, 0.7))
    assert [*unjudged(report)] == ["dense0"]
    assert wrong(report) == {"dense1": "scaled wrongly", "dense2": "part of it is wrong"}


def test_in_a_quiet_model_that_outlier_is_wrong_unless_routing_can_explain_it(against_exact):
    report = against_exact(0.005, dense0=(1, 0.18), experts=(1, 0.18))
    assert ([*wrong(report)], [*unjudged(report)]) == (["dense0"], ["experts"])


def test_an_error_in_all_the_gradients_is_no_outlier(against_exact):
    report = against_exact(0.2)
    assert [*wrong(report)] == NAMES
    assert any("another expert" in each for each in report.warnings)
