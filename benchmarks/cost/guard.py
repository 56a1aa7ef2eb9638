"""What a guarded step adds, against Megatron's `check_param_hashes_across_dp_replicas`.

Both run in the same processes, on the same model, in turn. Time is each rank's CPU time, its
communication threads included, so waiting for a core or a peer does not count. Memory is the
guard's peak, on the host and the device, over the bytes of the weights and their gradients.

The first step, like every Nth, checks the norm too. The time includes polling torch's store at the
roll call, but not importing the guard. A CPU that hashes more slowly gives a lower ratio.
"""

import contextlib
import functools
import gc
import logging
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import mcore_gradfix
from benchmarks.results import save, spread
from mcore_gradfix import cpu, harness
from mcore_gradfix.check import Layout

from .memory import host_and_all_tensor_bytes
from .options import repeats

# Layers and hidden size, for 100 million parameters on each rank.
SHAPES = ((24, 832), (240, 264))
# Each layout, and whether it has the distributed optimizer.
CASES = (
    (Layout(tp=2, sp=True), False),
    (Layout(tp=2, sp=True, dp=2), True),
    (Layout(tp=2, sp=True, dp=2), False),
)


def build(shape: tuple[int, int], layout: Layout, distributed: bool) -> tuple[Any, Any]:
    import torch
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    layout.initialize()
    config = TransformerConfig(
        num_layers=shape[0],
        hidden_size=shape[1],
        num_attention_heads=4,
        add_bias_linear=False,
        normalization="RMSNorm",
        **layout.config,
    )
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    model = GPTModel(config, spec, 2048, 16, position_embedding_type="rope")
    sharded = {"use_distributed_optimizer": distributed}
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(**sharded), model)
    for buffer in ddp.buffers:  # partial gradients, as SP gives; a backward pass adds nothing here
        generator = torch.Generator().manual_seed(parallel_state.get_tensor_model_parallel_rank())
        buffer.grad_data.uniform_(-1, 1, generator=generator)
    settings = OptimizerConfig(lr=1e-3, **sharded)
    return ddp, get_megatron_optimizer(settings, [ddp], use_gloo_process_groups=False)


@contextlib.contextmanager
def timing_the_guard(spent: list[float]) -> Iterator[None]:
    """Its three entry points, which is all that a step runs of it but a few lines of hooks."""
    from mcore_gradfix.guard.model_monitor import ModelMonitor

    def timed(method: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = method(*args, **kwargs)
            spent.append(time.process_time() - start)
            return result

        return wrapper

    names = ("begin_step", "judge_gradients", "judge_norm")
    with mock.patch.multiple(ModelMonitor, **{n: timed(getattr(ModelMonitor, n)) for n in names}):
        yield


def hash_check_seconds(ddp: Any) -> float:
    """Without the CPU stack's redirection of tensor calls, which would slow it down."""
    import torch
    from megatron.core.utils import check_param_hashes_across_dp_replicas

    with torch._C.DisableTorchFunction(), mock.patch.object(torch.Tensor, "cuda", lambda t: t):
        start = time.process_time()
        check_param_hashes_across_dp_replicas([ddp])
        return time.process_time() - start


def measure(
    shape: tuple[int, int], layout: Layout, distributed: bool, count: int
) -> dict[str, Any]:
    mcore_gradfix.apply()
    ddp, optimizer = build(shape, layout, distributed)
    reductions = sys.modules["megatron.core.distributed.finalize_model_grads"]
    partial = [(p.main_grad, p.main_grad.clone()) for p in ddp.parameters() if p.dim() == 1]

    def step() -> None:
        """The part of a step in which the guard runs."""
        for gradient, part in partial:
            gradient.copy_(part)
        reductions._allreduce_non_tensor_model_parallel_grads([ddp], ddp.config)
        reductions.reset_model_temporary_tensors(ddp.config, [ddp])
        optimizer.prepare_grads()

    def guard_seconds() -> float:
        spent: list[float] = []
        with timing_the_guard(spent):
            step()
        return sum(spent)

    hashes, first, later, idle = [], [], [], []
    for repeat in range(count):
        mcore_gradfix.apply(guard="raise", guard_every=1000 + repeat)  # new options start it anew
        gc.collect()
        hashes.append(hash_check_seconds(ddp))
        ratios = [guard_seconds() / hashes[-1] for _ in range(5)]
        first.append(ratios[0])
        later += ratios[1:3]
        idle.append(ratios[4])
        report = mcore_gradfix.guard_report()
        if report != mcore_gradfix.GuardReport(steps=(1, 2, 3)):
            raise RuntimeError(f"the guard did not judge the whole model: {report}")

    unguarded = host_and_all_tensor_bytes(step)
    mcore_gradfix.apply(guard="raise")
    added = host_and_all_tensor_bytes(step) - unguarded
    parameters = list(ddp.parameters())
    return {
        "parameters": sum(p.numel() for p in parameters),
        "tensors": len(parameters),
        "hash_seconds": statistics.median(hashes),
        "first": spread(first),
        "later": spread(later),
        "idle": spread(idle),
        "memory": added / sum(p.nbytes + p.main_grad.nbytes for p in parameters),
    }


def main() -> None:
    count = repeats(__doc__, usual=7, quick=5)
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    cpu.preload(*harness.MEGATRON)
    rows = []
    for layout, distributed in CASES:
        for shape in SHAPES:
            work = functools.partial(measure, shape, layout, distributed, count)
            ranks = cpu.run_ranks(work, layout.world_size, timeout=600)
            slowest = max(ranks, key=lambda each: each["first"]["median"])
            memory = max(each["memory"] for each in ranks)
            case = {"layout": str(layout), "distributed_optimizer": distributed}
            rows.append(case | slowest | {"memory": memory})
    save("cost/guard", {"repeats": count, "rows": rows}, ("torch", "megatron-core"))


if __name__ == "__main__":
    main()
