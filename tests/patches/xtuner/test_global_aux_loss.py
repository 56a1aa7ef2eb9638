"""XTuner's real loss contexts around a linear router, with gradients averaged as FSDP does."""

import pytest
import torch
import torch.distributed as dist

import mcore_gradfix
from mcore_gradfix.cpu import RankError, run_ranks

moe_loss = pytest.importorskip("xtuner.v1.loss.moe_loss")
MoE = pytest.importorskip("xtuner.v1.model.moe.moe").MoE

EXPERTS, TOPK = 4, 2
TOKENS = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
SPLITS = {1: [20], 2: [4, 16], 3: [3, 5, 12]}


def balancing_loss(logits, is_global):
    config = moe_loss.BalancingLossConfig(balancing_loss_global_average=is_global)
    context = config.build()
    assert config.balancing_loss_global_average is is_global
    local = logits.topk(TOPK).indices.flatten().bincount(minlength=EXPERTS)[None]
    dist.all_reduce(total := local.clone())
    context.accumulate(router_weights=logits.softmax(-1))
    return context.finalize(
        tokens_per_expert_local=local,
        tokens_per_expert_global=total,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOPK,
        non_pad_token=len(logits),
    )


def z_loss(logits, is_global):
    context = moe_loss.ZLossConfig(z_loss_global_average=is_global).build()
    total, world = MoE._z_loss_dist_token_count(None, context, len(logits), "cpu")
    return context.accumulate(
        router_logits=logits,
        num_tokens_local=len(logits),
        num_tokens_global=total,
        world_size=world,
    )


def router_gradient(loss, world, is_global, patch=None):
    def work():
        if patch is not None:
            mcore_gradfix.apply(**patch)
        weight = torch.randn(8, EXPERTS, generator=torch.Generator().manual_seed(1))
        logits = TOKENS.split(SPLITS[world])[dist.get_rank()] @ weight.requires_grad_()
        loss(logits, is_global).backward()
        dist.all_reduce(weight.grad)
        return weight.grad / world

    return run_ranks(work, world)[0]


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("loss", [balancing_loss, z_loss])
def test_the_local_form_depends_on_the_world_size_until_patched(loss, world, capfd):
    expected = router_gradient(loss, 1, is_global=False)
    assert (router_gradient(loss, world, False) - expected).norm() > 0.1 * expected.norm()
    assert (router_gradient(loss, world, False, {}) - expected).norm() <= 1e-4 * expected.norm()
    assert capfd.readouterr().err.count("_global_average=False") == 1
    with pytest.raises(RankError, match=r"GradfixError: .*_global_average=False"):
        router_gradient(loss, world, False, {"strict": True})


@pytest.mark.parametrize(("world", "is_global"), [(2, True), (1, False)])
@pytest.mark.parametrize("loss", [balancing_loss, z_loss])
def test_jobs_that_were_right_are_unchanged(loss, world, is_global):
    after = router_gradient(loss, world, is_global, {"strict": True})
    assert torch.equal(after, router_gradient(loss, world, is_global))
