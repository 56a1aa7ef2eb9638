"""Gemma 4's shared keys and values, where recomputation meets other settings."""

import pytest

from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.bridge import with_setting
from tests.patches.runs import full


@pytest.mark.parametrize(
    ("layout", "method", "layers"),
    [
        (Layout(pp=2), "uniform", 1),
        (Layout(), "block", 2),
        full(Layout(), "uniform", 3),
        full(Layout(tp=2, sp=True), "uniform", 2),
    ],
    ids=str,
)
def test_recomputation_changes_no_gradient(layout, method, layers):
    setting = {"recompute_method": method, "recompute_num_layers": layers}
    run = with_setting(
        layout, {"strict": True}, "gemma4", True, recompute_granularity="full", **setting
    )
    assert not run.wrong
