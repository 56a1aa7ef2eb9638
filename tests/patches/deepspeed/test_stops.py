"""Jobs that no patch can mend, each beside the nearest one that is sound."""

import pytest

import mcore_gradfix
from mcore_gradfix.rigs import accumulation
from mcore_gradfix.rigs.catalogue import first_case
from tests.patches.failures import stops_with
from tests.patches.rows import is_right

pytestmark = pytest.mark.spot


@pytest.mark.parametrize("zero", ["zero1 overlap", "zero2", "zero2 scattered"])
def test_ranks_that_use_other_weights_stop_where_their_buckets_cannot_be_mended(zero):
    assert not is_right(
        accumulation.run(None, {"skip": "zero_uneven_parameters"}, f"{zero} either")
    )
    with stops_with("zero_uneven_parameters", "used different parameters"):
        accumulation.run(None, {}, f"{zero} either")
    assert is_right(accumulation.run(None, {}, f"{zero} unused"))


def late(training):
    engine = training.engine(training.job.micro_batches)
    mcore_gradfix.apply()
    for places in training.steps(engine):
        for place in places:
            engine.backward(training.loss(engine, place))
            engine.step()


@pytest.mark.stack("deepspeed-0.14.2")
def test_a_late_apply_stops_a_job_only_if_its_experts_are_mixed():
    with stops_with("moe_contiguous", "came too late"):
        accumulation.run(None, None, "zero1 scattered moe", drive=late)
    assert is_right(accumulation.run(None, None, "zero1 moe", drive=late))


@pytest.mark.stack("deepspeed-0.18.5")
def test_a_late_apply_fetches_without_the_padding():
    dirty = first_case("zero3_fetch_padding").prepare
    assert is_right(accumulation.run(None, dirty, "zero3 fetch_by_sum", drive=late))
