"""One training step through Megatron's own DDP, schedule, `finalize_model_grads` and optimizer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from .layout import Layout
from .shards import load_shards, parameters_by_global_name, random_weights


@dataclass(frozen=True)
class Job:
    """A model and its data, whatever the layout."""

    build: Callable[[Layout], Any]
    """Returns a Megatron model."""
    token_losses: Callable[[Any, int], Tensor]
    """Given the model and a micro-batch's number, returns the loss of each token that counts."""
    micro_batches: int = 2
    distributed_optimizer: bool = False


@dataclass(frozen=True)
class Step:
    """What one rank computed."""

    rank: int
    loss: float
    grad_norm: float
    grads: dict[str, Tensor]
    weights: Mapping[str, Tensor]


class Trainer:
    """This rank's share of a job. Without `weights`, which only one rank can do, it draws them."""

    def __init__(self, job: Job, layout: Layout, weights: Mapping[str, Tensor] | None) -> None:
        self.job = job
        if not parallel_state.is_initialized():
            layout.initialize()
        self.model = job.build(layout)
        self.weights = random_weights(self.model) if weights is None else weights
        load_shards(self.model, self.weights)
        self.model.config.finalize_model_grads_func = finalize_model_grads
        sharded = {"use_distributed_optimizer": job.distributed_optimizer}
        self.ddp = DistributedDataParallel(
            self.model.config, DistributedDataParallelConfig(**sharded), self.model
        )
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=1e-3, **sharded), [self.ddp], use_gloo_process_groups=False
        )

    def step(self) -> Step:
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self._forward_backward()
        if self.job.distributed_optimizer:
            self._gather_gradients()
        grads = {  # before the optimizer clips them
            name: parameter.main_grad.clone()  # type: ignore[attr-defined]
            for name, parameter in parameters_by_global_name(self.model).items()
            if parameter.requires_grad
        }
        _, grad_norm, _ = self.optimizer.step()
        return Step(torch.distributed.get_rank(), loss, float(grad_norm), grads, self.weights)

    def present_weights(self) -> dict[str, Tensor]:
        return {
            name: p.detach().clone() for name, p in parameters_by_global_name(self.model).items()
        }

    def _gather_gradients(self) -> None:
        """After a reduce-scatter, only this rank's part of each bucket holds the result."""
        for buffer in (*self.ddp.buffers, *self.ddp.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                parts = list(bucket.grad_data.chunk(group.size()))
                torch.distributed.all_gather(parts, parts[group.rank()].clone(), group=group)

    def _forward_backward(self) -> float:
        dp_group = parallel_state.get_data_parallel_group()
        numbers = range(dp_group.rank(), self.job.micro_batches, dp_group.size())
        totals = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=iter(numbers),
            model=self.ddp,
            num_microbatches=len(numbers),
            seq_length=None,  # these two only size pipeline messages
            micro_batch_size=None,
        )
        total = torch.stack(totals).sum(0)
        with_cp = parallel_state.get_data_parallel_group(with_context_parallel=True)
        torch.distributed.all_reduce(total, group=with_cp)
        return float(total[0] / total[1])

    def _forward(self, numbers: Iterator[int], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        def loss_func(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            loss, tokens = losses.sum(), torch.tensor(losses.numel(), dtype=torch.int)
            return loss, tokens, torch.stack((loss.detach(), tokens))

        return self.job.token_losses(model, next(numbers)), loss_func
