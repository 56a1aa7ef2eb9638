"""Each case trains only the parameters in question, so that nothing dilutes the norm."""

import pytest
from megatron.core.extensions.transformer_engine import TELinear

import mcore_gradfix
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.gpt import MOE, gpt_job, native_mlp, training
from tests.patches.runs import patched, run_with, spot, unpatched
from tests.support import older_than

NAME = "grad_norm_shards"
SP2 = Layout(2, sp=True)


def with_a_duplicated_linear(model):
    config = model.config
    model.duplicated = TELinear(
        config.hidden_size,
        config.hidden_size,
        parallel_mode="duplicated",
        config=config,
        init_method=config.init_method,
        bias=False,
        skip_bias_add=False,
        skip_weight_param_allocation=False,
    )
    model.decoder.register_forward_hook(lambda _, __, hidden: model.duplicated(hidden)[0])
    return training("duplicated")(model)


UNINITIALIZED = {"perform_initialization": False}
EMBEDDING = gpt_job(then=training("embedding"), distributed_optimizer=True, **UNINITIALIZED)
# The job, its layout, and the first release that counts it right.
CASES = {
    "embedding": (EMBEDDING, SP2, "0.18"),
    "native linears": (gpt_job(native_mlp, training("mlp"), **UNINITIALIZED), SP2, "0.18"),
    "duplicated linear": (gpt_job(then=with_a_duplicated_linear), SP2, "0.17"),
    "experts": (
        gpt_job(then=training("experts"), moe_grouped_gemm=True, **MOE),
        Layout(2, sp=True, ep=2),
        "0.19",
    ),
}


@pytest.mark.parametrize(
    "case", ["embedding", "native linears", spot("duplicated linear"), spot("experts")]
)
def test_the_norm_is_one_ranks(case):
    job, layout, fixed_in = CASES[case]
    before, after = unpatched(job, layout), patched(job, layout)
    assert not before.wrong
    assert not after.comparison.grad_norm.is_off
    affected = older_than("megatron-core", fixed_in)
    assert before.comparison.grad_norm.is_off == affected
    assert bool(after.status[NAME].changes) == affected
    assert after.is_identical_to(before, norm=True) != affected


def test_an_optimizer_that_was_built_before_apply_is_still_fixed():
    def take_step(build):
        trainer = build()
        mcore_gradfix.apply(strict=True)
        return trainer.step()

    assert not run_with(EMBEDDING, SP2, take_step).comparison.grad_norm.is_off
