import pytest

from mcore_gradfix.check import Layout
from mcore_gradfix.rigs.gpt import all_to_all_job

from .runs import endings, patched, unpatched

NAME = "sink_cp_grad"

SINKS, NO_SINKS = (all_to_all_job(softmax_type=each) for each in ("learnable", "vanilla"))


@pytest.mark.full
def test_the_factor_grows_with_cp():
    wrong = unpatched(SINKS, Layout(cp=4)).wrong
    assert endings(wrong, 1) == {"softmax_offset"}
    assert [found.ratio for found in wrong.values()] == pytest.approx([4], rel=1e-4)
    assert not patched(SINKS, Layout(cp=4), only=NAME).wrong


def test_nothing_changes_without_sinks():
    assert patched(NO_SINKS, Layout(cp=2), only=NAME).is_identical_to(
        unpatched(NO_SINKS, Layout(cp=2))
    )
