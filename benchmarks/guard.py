"""What a guarded step adds, against Megatron's `check_param_hashes_across_dp_replicas`.

Both run in the same processes, on the same model, in turn. Time is each rank's CPU time, its
communication threads included, so waiting for a core or a peer does not count. Memory is the
guard's peak, on the host and the device, over the bytes of the weights and their gradients.
"""

import argparse
import contextlib
import gc
import logging
import os
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mcore_gradfix
from mcore_gradfix import check, cpu

# Layers and hidden size, for 100 million parameters on each rank at TP=2.
SHAPES = {"usual": (24, 832), "10x tensors": (240, 264)}
TIME_TARGET, MEMORY_TARGET = 0.2, 0.01


@dataclass(frozen=True)
class Cost:
    parameters: int
    tensors: int
    hash_seconds: float
    first: list[float]
    """Ratios to the hash check: a model's first step, a later guarded step, an unguarded one."""
    later: list[float]
    idle: list[float]
    memory: float


def build(shape: tuple[int, int], tp: int, distributed: bool) -> tuple[Any, Any]:
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tp, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=shape[0] * tp // 2,
        hidden_size=shape[1],
        num_attention_heads=4,
        add_bias_linear=False,
        normalization="RMSNorm",
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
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
    from mcore_gradfix.guard.watch import Watch

    def timed(method: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = method(*args, **kwargs)
            spent.append(time.process_time() - start)
            return result

        return wrapper

    methods = {name: vars(Watch)[name] for name in ("begin_step", "judge_gradients", "judge_norm")}
    for name, method in methods.items():
        setattr(Watch, name, timed(method))
    yield
    for name, method in methods.items():
        setattr(Watch, name, method)


def peak_bytes(step: Callable[[], object]) -> int:
    """Python's and NumPy's peak, plus every tensor that is allocated, as if none were freed."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        step()
        host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return host + sum(max(0, event.self_cpu_memory_usage) for event in profiler.events())


def hash_check_seconds(ddp: Any) -> float:
    """Without the CPU stack's redirection of tensor calls, which would slow it down."""
    import torch
    from megatron.core.utils import check_param_hashes_across_dp_replicas

    with torch._C.DisableTorchFunction(), mock.patch.object(torch.Tensor, "cuda", lambda t: t):
        start = time.process_time()
        check_param_hashes_across_dp_replicas([ddp])
        return time.process_time() - start


def measure(shape: tuple[int, int], tp: int, distributed: bool, repeats: int) -> Cost:
    mcore_gradfix.apply()
    ddp, optimizer = build(shape, tp, distributed)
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
    for repeat in range(repeats):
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

    unguarded = peak_bytes(step)
    mcore_gradfix.apply(guard="raise")
    added = peak_bytes(step) - unguarded
    parameters = list(ddp.parameters())
    held = sum(p.nbytes + p.main_grad.nbytes for p in parameters)
    size = sum(p.numel() for p in parameters)
    return Cost(size, len(parameters), statistics.median(hashes), first, later, idle, added / held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--distributed-optimizer", action="store_true")
    arguments = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler would print as it starts and stops
    logging.getLogger("mcore_gradfix").setLevel(logging.WARNING)
    cpu.preload(*check.MEGATRON)
    print(f"TP={arguments.tp} DP={arguments.dp}, fp32, on the rank where the guard costs most.")
    print(f"Targets: {TIME_TARGET:g} of the hash check's time, {MEMORY_TARGET:.0%} of memory.")
    for label, shape in SHAPES.items():
        costs = cpu.run_ranks(
            lambda shape=shape: measure(  # type: ignore[misc]
                shape, arguments.tp, arguments.distributed_optimizer, arguments.repeats
            ),
            arguments.tp * arguments.dp,
            timeout=600,
        )
        cost = max(costs, key=lambda each: statistics.median(each.first))
        print(f"\n{label}: {cost.parameters / 1e6:.0f}M parameters in {cost.tensors} tensors")
        print(f"  hash check      {cost.hash_seconds * 1e3:.0f} ms")
        for name, ratios in (("first", cost.first), ("later", cost.later), ("idle", cost.idle)):
            spread = f"{min(ratios):.4f} to {max(ratios):.4f}"
            print(f"  {name + ' step':<15} {statistics.median(ratios):.4f} of that ({spread})")
        print(f"  memory          {max(each.memory for each in costs):.2%}")


if __name__ == "__main__":
    main()
