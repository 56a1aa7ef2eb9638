"""`average_in_collective` on Megatron-FSDP, where True can be silently wrong."""

import pytest

import mcore_gradfix
from mcore_gradfix.cpu import RankError, run_ranks
from rigs.quadratic import FLAG, Outcome, Setup
from tests.support import older_than

TRUE = {FLAG: True}
DENSE, EXPERTS = Setup(fsdp=True), Setup(4, ep=2, fsdp=True)
HYBRID_PER_TOKEN = Setup(4, instances=2, per_token=True, fsdp=True)


def assert_cleared(outcome, reason):
    assert outcome.is_right
    assert not outcome.flag
    (warning,) = outcome.status.warnings
    assert reason in warning


def assert_left_alone(outcome, unpatched):
    assert outcome.is_right
    assert (outcome.flag, outcome.ratios) == (unpatched.flag, unpatched.ratios)
    assert not outcome.status.changes + outcome.status.warnings


def test_experts_get_ep_times_their_gradient():
    before, after = EXPERTS.run(**TRUE), EXPERTS.run({}, **TRUE)
    if older_than("megatron-core", "0.21"):
        assert before.has_ratio("dense", 1)
        assert before.has_ratio("expert", 2)
        assert_cleared(after, "drop the experts' scale (a factor of x2)")
    else:
        assert_left_alone(after, before)


def test_hybrid_sharding_divides_a_per_token_sum():
    assert HYBRID_PER_TOKEN.run(**TRUE).has_ratio("dense", 0.5)
    assert_cleared(HYBRID_PER_TOKEN.run({}, **TRUE), "per-token sum (a factor of 1/2)")


def test_a_dense_model_crashes():
    if older_than("megatron-core", "0.18"):
        assert_left_alone(DENSE.run({}, **TRUE), DENSE.run(**TRUE))
    else:
        with pytest.raises(RankError, match="AttributeError"):
            DENSE.run(**TRUE)
        assert_cleared(DENSE.run({}, **TRUE), "expert group that this model does not have")


@pytest.mark.parametrize(
    "setup",
    [Setup(ep=1, fsdp=True), Setup(4, ep=2, per_token=True, fsdp=True)],
    ids=["experts at EP=1", "per-token loss"],
)
def test_a_true_that_is_right_is_honoured(setup):
    assert_left_alone(setup.run({"strict": True}, **TRUE), setup.run(**TRUE))


@pytest.mark.parametrize("setup", [DENSE, EXPERTS], ids=["dense", "experts"])
def test_true_is_never_chosen_for_the_user(setup):
    assert_left_alone(setup.run({"strict": True}), setup.run())


def test_the_value_passed_to_apply_is_checked_too_and_the_config_is_untouched():
    def work():
        mcore_gradfix.apply(**TRUE)
        HYBRID_PER_TOKEN.initialize()
        config = HYBRID_PER_TOKEN.ddp_config(**TRUE)
        outcome = HYBRID_PER_TOKEN.outcome(HYBRID_PER_TOKEN.wrap(config))
        assert config.average_in_collective
        return outcome

    assert_cleared(Outcome.of(run_ranks(work, 4)), "per-token sum")


def test_apply_after_a_wrong_model_was_built_says_that_it_came_too_late():
    def work():
        HYBRID_PER_TOKEN.initialize()
        model = HYBRID_PER_TOKEN.wrap(HYBRID_PER_TOKEN.ddp_config(**TRUE))
        mcore_gradfix.apply(strict=True)
        return model

    with pytest.raises(RankError, match=r"came too late .* its gradients are wrong"):
        run_ranks(work, 4)
