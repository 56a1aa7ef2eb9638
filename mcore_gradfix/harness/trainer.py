"""One training step through Megatron's own DDP, schedule, `finalize_model_grads` and optimizer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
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
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from ..compare.step import Step
from .accelerator import on_device
from .layout import Layout
from .weights import (
    chunks_of,
    load_shards,
    of_all_experts,
    parameters_by_global_name,
    random_weights,
    stacked_experts,
    stacked_sections,
)


@dataclass(frozen=True)
class Job:
    """A model and its data, whatever the layout."""

    build: Callable[[Layout], Any]
    """Returns a Megatron model, or this rank's virtual pipeline stages of it."""
    token_losses: Callable[[Any, int], Tensor]
    """Given the model and a micro-batch's number, returns the loss of each token that counts.
    Before the last pipeline stage, it returns the model's output."""
    micro_batches: int = 2
    distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False
    batch_shape: tuple[int, int] | None = None
    """Sequences and their length. It sizes pipeline messages, unless lengths may vary."""
    ddp: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """More fields of the DDP config."""
    finalize: Callable[..., None] | None = None
    """What its trainer calls in the place of Megatron's `finalize_model_grads`."""
    summed: Callable[[Tensor, int], tuple[Tensor, Tensor]] | None = None
    """Given the token losses and the micro-batch's number, its trainer's own sum and count."""


class Trainer:
    """This rank's share of a job. Without `weights`, which only one rank can do, it draws them."""

    def __init__(self, job: Job, layout: Layout, weights: Mapping[str, Tensor] | None) -> None:
        self.job = job
        if not parallel_state.is_initialized():
            layout.initialize()
        self.chunks = on_device(chunks_of(job.build(layout)))
        self.model = self.chunks[0]
        config = self.model.config
        in_precision = [Float16Module(config, c) if config.bf16 else c for c in self.chunks]
        self.weights = random_weights(self.chunks) if weights is None else weights
        load_shards(self.chunks, self.weights)

        sharded = {"use_distributed_optimizer": job.distributed_optimizer}
        usual = {"grad_reduce_in_fp32": config.bf16, "overlap_grad_reduce": job.overlap_grad_reduce}
        ddp_config = DistributedDataParallelConfig(**{**usual, **sharded, **job.ddp})
        self.ddps = [DistributedDataParallel(config, ddp_config, c) for c in in_precision]
        self.ddp = self.ddps[0]
        config.finalize_model_grads_func = job.finalize or finalize_model_grads
        if ddp_config.overlap_grad_reduce:
            config.no_sync_func = _one_or_all([ddp.no_sync for ddp in self.ddps])
        precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=1e-3, **precision, **sharded),
            self.ddps,
            use_gloo_process_groups=False,
        )

    def step(self) -> Step:
        loss = self.forward_backward()
        grads = whole_gradients(self.ddps, self.chunks)  # before the optimizer clips them
        _, grad_norm, _ = self.optimizer.step()
        rank, sections = torch.distributed.get_rank(), stacked_sections(self.chunks)
        return Step(rank, loss, float(grad_norm), grads, self.weights, sections)

    def forward_backward(self) -> float:
        for ddp in self.ddps:
            ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        dp_group = parallel_state.get_data_parallel_group()
        numbers = range(dp_group.rank(), self.job.micro_batches, dp_group.size())
        sequences, length = self.job.batch_shape or (1, 1)
        totals = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=_one_or_all([iter(numbers) for _ in self.ddps]),
            model=_one_or_all(self.ddps),
            num_microbatches=len(numbers),
            seq_length=length,
            micro_batch_size=sequences,
        )
        total = sum(totals, on_device(torch.zeros(2)))  # only the last pipeline stage has any
        for group in (
            parallel_state.get_data_parallel_group(with_context_parallel=True),
            parallel_state.get_pipeline_model_parallel_group(),
        ):
            torch.distributed.all_reduce(total, group=group)
        return float(total[0] / total[1])

    def _forward(self, numbers: Iterator[int], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        number = next(numbers)

        def loss_func(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            plain = losses.float().sum(), losses.new_tensor(losses.numel(), dtype=torch.int)
            loss, tokens = self.job.summed(losses, number) if self.job.summed else plain
            return loss, tokens, torch.stack(plain).detach()

        with model.register_forward_pre_hook(lambda _, *call: on_device(call), with_kwargs=True):
            return self.job.token_losses(model, number), loss_func


def whole_gradients(ddps: list[Any], chunks: list[Any]) -> dict[str, Tensor]:
    """After a reduce-scatter, only this rank's part of each bucket holds the result."""
    for ddp in (ddp for ddp in ddps if ddp.ddp_config.use_distributed_optimizer):
        for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                parts = list(bucket.grad_data.chunk(group.size()))
                torch.distributed.all_gather(parts, parts[group.rank()].clone(), group=group)
    stacked = stacked_experts(chunks)
    return {
        name: (of_all_experts if name in stacked else torch.clone)(vars(parameter)["main_grad"])
        for name, parameter in parameters_by_global_name(chunks).items()
        if parameter.requires_grad
    }


def _one_or_all(for_each_chunk: list[Any]) -> Any:
    """Megatron's schedules take a list only where there are virtual stages."""
    return for_each_chunk if len(for_each_chunk) > 1 else for_each_chunk[0]
