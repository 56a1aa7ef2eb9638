import pytest

import mcore_gradfix
from mcore_gradfix.rigs.quadratic import Setup
from stacks import BASE
from tests.patches.failures import raises_on_a_rank, stops_with
from tests.patches.runs import spot
from tests.support import older_than

NAME = "fsdp_grad_groups"
STRICT = {"strict": True}
ADDS_TO_ITSELF, RESCALES = older_than("megatron-core", "0.17"), older_than("megatron-core", "0.20")
EP_ON_ALL_RANKS = Setup(2, ep=2, fsdp=True)


@pytest.mark.parametrize(
    ("setup", "kind", "in_0_16", "in_0_17"),
    [
        spot(EP_ON_ALL_RANKS, "expert", 3.75, 0.75),
        (Setup(2, ep=2, fsdp=True, per_token=True), "expert", 3, 1),
        (Setup(2, instances=2, fsdp=True), "dense", 3.75, 0.75),
        (Setup(1, fsdp=True), "dense", 3, 1),
    ],
    ids=["experts", "experts, per-token loss", "hybrid", "one rank"],
)
def test_a_shard_group_of_one_rank(setup, kind, in_0_16, in_0_17):
    factor = in_0_16 if ADDS_TO_ITSELF else in_0_17 if RESCALES else 1
    before, after = setup.run(), setup.run(STRICT)
    assert before.has_ratio(kind, factor)
    assert after.is_right
    assert bool(after.status[NAME].changes) == (factor != 1)


def test_a_model_that_was_built_before_apply_is_still_fixed():
    def build():
        model = EP_ON_ALL_RANKS.wrap(EP_ON_ALL_RANKS.ddp_config())
        mcore_gradfix.apply(**STRICT)
        EP_ON_ALL_RANKS.step(model)  # the second step must start from a clean buffer too
        return model

    assert EP_ON_ALL_RANKS.run(build=build).is_right


@pytest.mark.spot
def test_hybrid_sharding_with_ep_is_right_or_refused():
    setup = Setup(4, ep=2, instances=2, fsdp=True)
    if ADDS_TO_ITSELF:
        assert not setup.run().is_right
        with raises_on_a_rank(r"ValueError: .*reduces experts as if they were dense"):
            setup.run({})
    else:
        assert setup.run(STRICT).is_right


@pytest.mark.stack(BASE)
def test_a_late_apply_stops_hybrid_sharding_only_with_ep():
    def run(ep):
        def build():
            model = setup.wrap(setup.ddp_config())
            mcore_gradfix.apply()
            return model

        return (setup := Setup(4, ep=ep, instances=2, fsdp=True)).run(build=build)

    assert run(1).is_right
    with stops_with(NAME, "as if they were dense"):
        run(2)


def test_hybrid_sharding_at_ep_1_is_accepted_even_with_the_flag():
    outcome = Setup(4, ep=1, instances=2, fsdp=True).run(STRICT, average_in_collective=True)
    assert outcome.is_right
    assert outcome.flag
    assert not outcome.status[NAME].changes
