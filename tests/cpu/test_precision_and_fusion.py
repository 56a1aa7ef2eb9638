"""Training steps through Megatron's DDP and optimizer, against the plain fp32 ones."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests.cpu import models

EXACT_FUSIONS = {
    "masked_softmax_fusion": True,
    "bias_dropout_fusion": True,
    "bias_activation_fusion": True,
    "gradient_accumulation_fusion": True,
}
# Megatron's fused loss rounds the logits' gradient to bf16, whatever the model's dtype.
MS_SWIFTS_FUSIONS = {**EXACT_FUSIONS, "cross_entropy_loss_fusion": True}
LEARNING_RATE, LOSS_SCALE = 1e-3, 8.0


def train(
    name, dtype=torch.float32, sharded=False, loss_scale=LOSS_SCALE, round_to=None, **options
):
    """The loss and the gradient's norm in two steps, or None for a step that overflowed."""
    precision = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16}
    precision["fp16"] = dtype == torch.float16
    model = models.build(name, **precision, **options)
    if dtype != torch.float32:
        model.to(dtype)
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=sharded
    )
    ddp = DistributedDataParallel(model.config, config, model)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(
            lr=LEARNING_RATE,
            use_distributed_optimizer=sharded,
            initial_loss_scale=loss_scale,
            **precision,
        ),
        [ddp],
        use_gloo_process_groups=False,
    )
    history = []
    for _ in range(2):
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        loss = models.summed_loss(ddp, packed=True) / sum(models.LENGTHS)
        optimizer.scale_loss(loss * dist.get_world_size()).backward()  # DDP averages
        finalize_model_grads([ddp])
        stepped, norm, _ = optimizer.step()
        for parameter in model.parameters() if round_to else ():
            parameter.data.copy_(parameter.to(round_to))
        dist.all_reduce(loss := loss.detach())
        history.append((loss.item(), float(norm)) if stepped else None)
    return history


def on_ranks(ranks, *args, **options):
    return models.on_ranks(ranks, lambda: train(*args, **options))


@functools.cache
def plain(name, dtype=None):
    """With `dtype`, the updated weights are rounded as mixed precision rounds its own."""
    return on_ranks(1, name, round_to=dtype, **dict.fromkeys(MS_SWIFTS_FUSIONS, False))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_fusions_change_nothing(name):
    fused = on_ranks(1, name, **EXACT_FUSIONS)
    torch.testing.assert_close(fused, plain(name), rtol=1e-5, atol=0)


@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "distributed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_follows_fp32(dtype, sharded):
    history = on_ranks(2, "qwen3", dtype, sharded, **MS_SWIFTS_FUSIONS)
    expected = plain("qwen3", dtype)
    torch.testing.assert_close(history, expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
    (first_loss, _), (second_loss, _) = history
    assert second_loss < 0.98 * first_loss


def test_fp16_skips_the_steps_that_overflow():
    assert on_ranks(1, "qwen3", torch.float16, loss_scale=2.0**32) == [None, None]


def refusal_of(name, **options):
    def work():
        with pytest.raises(NotImplementedError) as raised:
            train(name, **options)
        return str(raised.value)

    return models.on_ranks(1, work)


def test_fused_permutation_is_refused_by_its_flag():
    assert "turn moe_permute_fusion off" in refusal_of("qwen3_moe", moe_permute_fusion=True)


def test_a_triton_kernel_raises_with_its_name():
    refusal = refusal_of("qwen3", cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te")
    assert re.search(r"no kernel for Triton's transformer_engine\..*entropy", refusal)
