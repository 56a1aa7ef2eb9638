"""megatron-core's faults and PEFT's, with no mcore-bridge in the process."""

import dataclasses
from collections.abc import Callable
from typing import Any

import mcore_gradfix
from mcore_gradfix.compare.difference import Difference, worst
from mcore_gradfix.compare.step import Step
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from rigs import dsa, gpt, routers
from rigs.mtp import gpt_mtp_job
from rigs.quadratic import Setup, Shard
from rigs.routers import Loss
from rigs.uncounted import TrainerWithoutCount

from ..catalogue import TP_SIZES
from ..measured import Measured, Patches, against, norm_of
from ..whole_model import on_layout

_SP2 = Layout(2, sp=True)
_FOR_EVERY_TP: dict[str, Any] = {"num_attention_heads": max(TP_SIZES)}
_MOE = gpt.gpt_job(moe_grouped_gemm=True, **gpt.MOE, **_FOR_EVERY_TP)
_FOR_LOADING = gpt.gpt_job(perform_initialization=False, **_FOR_EVERY_TP)  # as in mcore-bridge
_SINKS_ALONE = gpt.gpt_job(then=gpt.training("softmax_offset"), softmax_type="learnable")
_GATED_DELTA_NET = gpt.gated_delta_net_job()
_MTP = gpt_mtp_job(per_token=False)
_MTP_WITH_TARGETS = dataclasses.replace(  # the first two micro-batches leave a rank without any
    _MTP, token_losses=lambda model, number: _MTP.token_losses(model, number + 2)
)
_PEFT_LORA = gpt.gpt_job(gpt.native_mlp, gpt.with_peft_lora)


def expert_dp_group(patches: Patches, tp: int = 2) -> Measured:
    return on_layout(_MOE, Layout(tp, sp=True), patches)


def grad_norm_shards(patches: Patches, tp: int = 2) -> Measured:
    return on_layout(_FOR_LOADING, Layout(tp, sp=True), patches)


def grad_norm_shards_sinks(patches: Patches) -> Measured:
    return on_layout(_SINKS_ALONE, _SP2, patches)


def gdn_out_norm_sum(patches: Patches) -> Measured:
    return on_layout(_GATED_DELTA_NET, Layout(2), patches)


def mtp_loss_tokens(patches: Patches) -> Measured:
    return on_layout(_MTP_WITH_TARGETS, Layout(cp=2), patches)


def mtp_loss_tokens_empty(patches: Patches) -> Measured:
    return on_layout(_MTP, Layout(cp=2), patches)


def peft_megatron_lora(patches: Patches) -> Measured:
    def one_rank() -> Step:
        mcore_gradfix.apply(only="peft_megatron_lora")  # or one rank crashes too
        return Trainer(_PEFT_LORA, Layout(), None).step()

    return on_layout(_PEFT_LORA, _SP2, patches, reference=run_ranks(one_rank, 1)[0])


def dsa_indexer(patches: Patches) -> Measured:
    ((weights, expected),) = run_ranks(dsa.in_one_call, 1)

    def work() -> Step:
        mcore_gradfix.apply(**patches)
        return Trainer(dsa.dsa_job(per_token=False), _SP2, weights).step()

    steps = run_ranks(work, _SP2.world_size)
    return against(expected, [step.grads for step in steps], [step.grad_norm for step in steps])


def _router(
    loss: Loss, layout: Layout, patches: Patches, trainer: type[Trainer] = Trainer
) -> Measured:
    found = routers.run([loss], layout, patches, trainer)[loss]
    return Measured({"router.weight": found.difference}, found.grad_norm)


def moe_aux_loss_tokens(patches: Patches, tp: int = 2) -> Measured:
    return _router(Loss("aux_loss"), Layout(tp, sp=True), patches)


def moe_aux_loss_tokens_padded(patches: Patches) -> Measured:
    return _router(Loss("aux_loss", padded=True), _SP2, patches)


def moe_z_loss_tokens(patches: Patches, tp: int = 2) -> Measured:
    return _router(Loss("z_loss"), Layout(tp, sp=True), patches)


def moe_z_loss_tokens_padded(patches: Patches) -> Measured:
    return _router(Loss("z_loss", per_token=False, padded=True), _SP2, patches)


def moe_global_aux_loss_dp(patches: Patches) -> Measured:
    return _router(Loss("global_aux_loss"), Layout(dp=2), patches)


def aux_loss_without_count(patches: Patches) -> Measured:
    return _router(Loss("aux_loss"), _SP2, patches, TrainerWithoutCount)


def _quadratic(setup: Setup, step: Callable[[Setup], list[Shard]], patches: Patches) -> Measured:
    def work() -> list[Shard]:
        mcore_gradfix.apply(**patches)
        setup.initialize()
        return step(setup)

    shards = [shard for rank in run_ranks(work, setup.world) for shard in rank]
    kinds, grads, expected = zip(*shards, strict=True)
    return Measured(
        {
            kind: worst(Difference.between(grad, right) for k, grad, right in shards if k == kind)
            for kind in sorted(set(kinds))
        },
        Difference.between(norm_of(grads), norm_of(expected)),
    )


def _step_on_megatron_fsdp(setup: Setup) -> list[Shard]:
    return setup.step(setup.wrap(setup.ddp_config()))


def average_in_collective(patches: Patches) -> Measured:
    setup = Setup(4, instances=2, per_token=True, fsdp=True, ddp={"average_in_collective": True})
    return _quadratic(setup, _step_on_megatron_fsdp, patches)


def fsdp_grad_groups(patches: Patches) -> Measured:
    return _quadratic(Setup(2, ep=2, fsdp=True), _step_on_megatron_fsdp, patches)


def torch_fsdp2_per_token(patches: Patches) -> Measured:
    return _quadratic(Setup(3, per_token=True), Setup.step_on_torch_fsdp2, patches)
