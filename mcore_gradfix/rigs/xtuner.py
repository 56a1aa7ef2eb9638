"""XTuner's real dense Qwen3 and its real auxiliary losses, against one rank.

It needs a checkout of XTuner on the path.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import distribute_tensor
from xtuner.v1.config import FSDPConfig
from xtuner.v1.data_proto import SequenceContext
from xtuner.v1.loss import moe_loss
from xtuner.v1.model.base import HFSaveCfg
from xtuner.v1.model.dense.qwen3 import Qwen3Dense8BConfig
from xtuner.v1.model.moe.moe import MoE
from xtuner.v1.module.attention import MHAConfig

from ..compare.step import Step
from ..harness.layout import Layout
from ..harness.runs import Patches, Run, run_patched, run_step
from .steps import step_of

_SEQUENCES = torch.randint(32, (4, 1, 9), generator=torch.Generator().manual_seed(0))
_EXPERTS, _TOPK = 4, 2
_TOKENS = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
_TOKENS_PER_RANK = {1: [20], 2: [4, 16], 3: [3, 5, 12]}


def _against_one_rank(step: Callable[[], Step], layout: Layout, patches: Patches) -> Run:
    return run_step(step, layout.world_size, run_patched(step, 1, None)[0], patches)


def _dense_model(fp32_keys: Sequence[str] | None, hsdp: int | None) -> Any:
    attention = MHAConfig(
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        qk_norm=True,
        attn_impl="eager_attention",
    )
    config = Qwen3Dense8BConfig(
        vocab_size=32,
        num_hidden_layers=1,
        hidden_size=16,
        intermediate_size=24,
        attention=attention,
        compile_cfg=False,
        hf_save_cfg=HFSaveCfg(fp32_keys_pattern=fp32_keys),
    )
    fp32 = {"param_dtype": torch.float32, "reduce_dtype": torch.float32}
    sharding = FSDPConfig(torch_compile=False, recompute_ratio=0, hsdp_sharding_size=hsdp, **fp32)
    model = config.build().fully_shard(sharding)
    with torch.no_grad():
        for name, p in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            whole = 0.3 * torch.randn(p.shape, generator=generator)
            p.copy_(distribute_tensor(whole, p.device_mesh, p.placements))
    return model


def run_dense(
    layout: Layout,
    patches: Patches,
    fp32_keys: Sequence[str] | None = (r"^model\.norm\.", "q_norm"),
    hsdp: int | None = None,
) -> Run:
    """Under XTuner's own `fully_shard`, over `layout.dp` ranks in shard groups of `hsdp`."""

    def step() -> Step:
        world = dist.get_world_size()
        model = _dense_model(fp32_keys, hsdp if world > 1 else None)
        mine = _SEQUENCES.chunk(world)[dist.get_rank()]
        for tokens in mine:
            context = SequenceContext.from_input_ids((tokens[:, :-1],), device="cpu")
            loss = torch.nn.functional.cross_entropy(model(context)["logits"][0], tokens[0, 1:])
            (loss / len(mine)).backward()
        model.scale_and_reduce_grad()
        return step_of({name: p.grad.full_tensor() for name, p in model.named_parameters()})

    return _against_one_rank(step, layout, patches)


def balancing_loss(logits: Tensor, is_global: bool) -> Any:
    config = moe_loss.BalancingLossConfig(balancing_loss_global_average=is_global)
    context = config.build()
    assert config.balancing_loss_global_average is is_global, "the user's config was changed"
    local = logits.topk(_TOPK).indices.flatten().bincount(minlength=_EXPERTS)[None]
    dist.all_reduce(total := local.clone())
    context.accumulate(router_weights=logits.softmax(-1))
    return context.finalize(
        tokens_per_expert_local=local,
        tokens_per_expert_global=total,
        n_routed_experts=_EXPERTS,
        num_experts_per_tok=_TOPK,
        non_pad_token=len(logits),
    )


def z_loss(logits: Tensor, is_global: bool) -> Any:
    context = moe_loss.ZLossConfig(z_loss_global_average=is_global).build()
    total, world = MoE._z_loss_dist_token_count(None, context, len(logits), "cpu")
    return context.accumulate(
        router_logits=logits,
        num_tokens_local=len(logits),
        num_tokens_global=total,
        world_size=world,
    )


def run_aux_loss(
    layout: Layout,
    patches: Patches,
    loss: Callable[[Tensor, bool], Any] = z_loss,
    is_global: bool = False,
) -> Run:
    """A linear router on up to three ranks, with its gradient averaged as FSDP does."""

    def step() -> Step:
        world = dist.get_world_size()
        weight = torch.randn(8, _EXPERTS, generator=torch.Generator().manual_seed(1))
        logits = _TOKENS.split(_TOKENS_PER_RANK[world])[dist.get_rank()] @ weight.requires_grad_()
        (grad,) = torch.autograd.grad(loss(logits, is_global), weight)
        dist.all_reduce(grad)
        return step_of({"router.weight": grad / world})

    return _against_one_rank(step, layout, patches)
