"""`all-linear` LoRA on mcore-bridge's NPU branch, with NVIDIA's layers standing for TENPU's.

Like TENPU's, they have local widths and no `_rmsnorm`. The reference is one rank on the GPU branch.
"""

import functools

import pytest
from megatron.core.extensions.transformer_engine import TELayerNormColumnParallelLinear
from torch.nn.functional import rms_norm

import mcore_gradfix
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.rigs.npu_branch import take_npu_branch
from mcore_gradfix.rigs.tiny import tiny_config
from tests.patches.failures import raises_on_a_rank
from tests.patches.runs import full, patched, run_with

NAME, SP2 = "lora_npu_fused_norm", Layout(2, sp=True)


@functools.cache
def job(model_type, **config):
    return language_model_job(tiny_config(model_type), lora=True, **config)


def on_npu(job, layout, before=lambda: None, **options):
    def take_step(build):
        take_npu_branch()
        before()
        mcore_gradfix.apply(strict=True, **options)
        return build().step()

    return run_with(job, layout, take_step)


def assert_mended(found):
    assert not (found.wrong or found.comparison.grad_norm.is_off)
    assert found.status[NAME].changes


def test_one_rank_crashes_too_until_patched():
    with raises_on_a_rank("requires base_layer to expose post-norm activations"):
        on_npu(job("qwen3"), Layout(), skip=NAME)
    assert_mended(on_npu(job("qwen3"), Layout()))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (job("qwen3"), Layout(2)),
        full(job("qwen3"), Layout(4, sp=True)),
        full(job("qwen3"), Layout(2, sp=True, pp=2)),
        full(job("qwen3", normalization="LayerNorm"), SP2),
        (
            job(
                "qwen3",
                recompute_granularity="full",
                recompute_method="uniform",
                recompute_num_layers=1,
            ),
            SP2,
        ),
        (job("qwen3_5"), SP2),
        full(job("qwen3_moe"), Layout(2, sp=True, ep=2)),
        full(job("deepseek_v3"), SP2),
    ],
    ids=[
        "TP",
        "TP=4+SP",
        "PP",
        "LayerNorm",
        "recompute",
        "gated delta net",
        "MoE",
        "MLA",
    ],
)
def test_a_whole_model_has_one_ranks_gradients(model, layout):
    assert_mended(on_npu(model, layout))


def test_a_layer_that_has_its_own_norm_keeps_it():
    """As MindSpeed's, which also returns no second output."""

    def as_mindspeed():
        forward = TELayerNormColumnParallelLinear.forward

        def without_the_norm(layer, x):
            layer.return_layernorm_output = False
            return forward(layer, x)

        TELayerNormColumnParallelLinear.forward = without_the_norm
        TELayerNormColumnParallelLinear._rmsnorm = lambda layer, x: rms_norm(
            x, x.shape[-1:], layer.layer_norm_weight, layer.eps
        )

    before, after = (on_npu(job("qwen3"), SP2, as_mindspeed, skip=skip) for skip in (NAME, None))
    assert after.is_identical_to(before)
    assert not (after.wrong or after.status[NAME].changes)


def test_it_is_not_needed_without_an_npu():
    assert patched(job("qwen3"), Layout()).status[NAME].state == "not_needed"
