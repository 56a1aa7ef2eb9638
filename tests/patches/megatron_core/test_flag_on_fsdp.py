"""`average_in_collective` on Megatron-FSDP, where True can be silently wrong."""

import pytest
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as buffers

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.rigs.quadratic import FLAG, Setup
from mcore_gradfix.rigs.rewriting import rewritten
from stacks import BASE
from tests.patches.failures import raises_on_a_rank, stops_with
from tests.support import older_than

TRUE = {FLAG: True}
DENSE, EXPERTS = Setup(fsdp=True), Setup(4, ep=2, fsdp=True)
HYBRID_PER_TOKEN = Setup(4, instances=2, per_token=True, fsdp=True)


def assert_cleared(outcome, reason):
    assert outcome.is_right
    assert not outcome.flag
    (warning,) = outcome.status[FLAG].warnings
    assert reason in warning


def assert_left_alone(outcome, unpatched):
    assert outcome.is_right
    assert outcome.flag == unpatched.flag
    assert outcome.is_identical_to(unpatched)
    assert not outcome.status[FLAG].changes + outcome.status[FLAG].warnings


@pytest.mark.spot
def test_experts_get_ep_times_their_gradient():
    before, after = EXPERTS.run(**TRUE), EXPERTS.run({}, **TRUE)
    if older_than("megatron-core", "0.21"):
        assert before.has_ratio("dense", 1)
        assert before.has_ratio("expert", 2)
        assert_cleared(after, "drop the experts' scale (a factor of x2)")
    else:
        assert_left_alone(after, before)


@pytest.mark.spot
def test_a_dense_model_keeps_a_true_unless_it_would_crash():
    if older_than("megatron-core", "0.18"):
        assert_left_alone(DENSE.run({}, **TRUE), DENSE.run(**TRUE))
    else:
        with raises_on_a_rank("AttributeError"):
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
    def build():
        config = HYBRID_PER_TOKEN.ddp_config(**TRUE)
        model = HYBRID_PER_TOKEN.wrap(config)
        assert config.average_in_collective
        return model

    assert_cleared(HYBRID_PER_TOKEN.run(TRUE, build), "per-token sum (a factor of 1/2)")


def test_apply_after_a_wrong_model_was_built_says_that_it_came_too_late():
    def work():
        HYBRID_PER_TOKEN.initialize()
        model = HYBRID_PER_TOKEN.wrap(HYBRID_PER_TOKEN.ddp_config(**TRUE))
        mcore_gradfix.apply()
        return HYBRID_PER_TOKEN.step(model)

    with stops_with(FLAG, "came too late: with the flag"):
        run_ranks(work, 4)


@pytest.fixture
def scaling_in_the_caller(monkeypatch):
    """As under MindSpeed 0.16: the reduction scales the new gradient, whatever its helper did."""
    pipeline, name = buffers.GradReducePipeline, "_bucket_group_gradient_reduce"
    line = 'if ddp_config.data_parallel_sharding_strategy == "no_shard":'
    scaled = rewritten(getattr(pipeline, name), {line: f"bucket.data.mul_(scaling_factor)\n{line}"})
    monkeypatch.setattr(pipeline, name, scaled)


@pytest.mark.stack(BASE)
def test_a_true_is_honoured_where_the_caller_scales(scaling_in_the_caller):
    assert_left_alone(EXPERTS.run({"strict": True}, **TRUE), EXPERTS.run(**TRUE))


@pytest.mark.stack(BASE)
def test_a_false_that_both_the_caller_and_its_helper_scale_stops(scaling_in_the_caller):
    assert not EXPERTS.run().is_right
    with stops_with(FLAG, "scales the accumulated gradient again"):
        EXPERTS.run({})


@pytest.mark.stack(BASE)
def test_a_true_is_kept_and_warned_about_where_the_reduction_is_unknown(monkeypatch):
    line = "ddp_config = self.buffer.ddp_config"
    edits = {line: f"{line}\nassert self.buffer.dist_index"}  # which no trial has
    reduce = rewritten(buffers.GradReducePipeline._bucket_group_gradient_reduce, edits)
    reduce.__module__ = "another_library"
    monkeypatch.setattr(buffers.GradReducePipeline, "_bucket_group_gradient_reduce", reduce)
    outcome = EXPERTS.run({}, **TRUE)
    assert (outcome.flag, outcome.status[FLAG].state) == (True, "unsupported")
