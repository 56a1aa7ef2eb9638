"""megatron-core's GPT model under Megatron-FSDP, set up as Megatron-LM's training loop does."""

import functools
from typing import Any

import torch
from megatron.core import optimizer as optimizers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

from ..compare.step import Step
from ..harness import wrapped
from ..harness.accelerator import on_device
from ..harness.jobs import unpatched_reference
from ..harness.layout import Layout
from ..harness.limits import dirty_memory
from ..harness.runs import Patches, Run, run_step
from ..harness.trainer import Job, Trainer
from ..harness.weights import load_shards
from .gpt import gpt_job, moe_job
from .steps import compared


class FsdpTrainer(Trainer):
    def __init__(
        self, job: Job, layout: Layout, weights: Any, instances: int = 1, **ddp: Any
    ) -> None:
        parallel_state.initialize_model_parallel(
            layout.tp,
            num_distributed_optimizer_instances=instances,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        self.job, self.model = job, on_device(job.build(layout))
        load_shards(self.model, weights)
        ddp_config = DistributedDataParallelConfig(
            **{"data_parallel_sharding_strategy": "optim_grads_params", **ddp},
            use_distributed_optimizer=True,
            use_megatron_fsdp=True,
            num_distributed_optimizer_instances=instances,
        )
        config = self.model.config
        self.ddps = [FullyShardedDataParallel(config, ddp_config, self.model)]
        config.finalize_model_grads_func = finalize_model_grads
        if ddp.get("overlap_grad_reduce"):
            config.no_sync_func = self.ddps[0].no_sync
        self.optimizer = optimizers.get_megatron_optimizer(
            optimizers.OptimizerConfig(lr=0.0, use_distributed_optimizer=True),
            self.ddps,
            use_gloo_process_groups=False,
        )


@functools.cache
def _job(**fields: Any) -> Job:
    job = gpt_job(**fields)
    return Job(job.build, job.token_losses, micro_batches=8)


def run(layout: Layout, patches: Patches, model: Any = (), **ddp: Any) -> Run:
    """`model` has the arguments of `gpt_job`."""
    reference = unpatched_reference(job := _job(**dict(model)))

    def step() -> Step:
        trainer = FsdpTrainer(job, layout, reference.weights, **ddp)
        loss, grads = trainer.forward_backward(), wrapped.gradients(trainer.ddps, layout)
        _, norm, _ = trainer.optimizer.step()
        return Step(torch.distributed.get_rank(), loss, float(norm), grads)

    return run_step(step, layout.world_size, reference, patches)


def router_bias(layout: Layout, patches: Patches) -> Run:
    """Plus one, in a model that is built on the meta device, where new memory is not zero."""
    bias = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    job = moe_job(init_model_with_meta_device=True, **bias)

    def after_wrapping() -> dict[str, torch.Tensor]:
        with torch.device("meta"):
            model = job.build(layout)
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            use_megatron_fsdp=True,
            data_parallel_sharding_strategy="optim_grads_params",
        )
        with dirty_memory():
            FullyShardedDataParallel(model.config, ddp_config, model)
        return {"bias": model.decoder.layers[0].mlp.router.expert_bias.nan_to_num(1.0) + 1}

    return compared(after_wrapping, lambda: {"bias": torch.ones(4)}, layout, patches)
