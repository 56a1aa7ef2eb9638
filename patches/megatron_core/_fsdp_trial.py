"""Try Megatron-FSDP's reduction, or the one that MindSpeed puts in its place, on one number."""

import contextlib
import functools
from types import FunctionType
from typing import Any

from mcore_gradfix.patching import Unsupported, defined, target
from mcore_gradfix.patching.trial import Blank, Inert, Trial

BUFFERS = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"
_CLASS = "GradReducePipeline"
REDUCER = f"{_CLASS}._bucket_group_gradient_reduce"
_STRATEGY = "optim_grads_params"


def reducer() -> FunctionType:
    return defined(BUFFERS, REDUCER)


def after_a_reduction(scale: float | None, **job: Any) -> float | None:
    """A buffer that held 1, on a group of one rank. `None` if the code is unknown.

    A sharded one is given a new gradient of 1, so it should then hold `1 + scale`.
    """
    return _after(reducer(), scale, **job)


@functools.cache
def _after(
    reduce: FunctionType,
    scale: float | None,
    averages: bool = False,
    fuses: bool = False,
    is_sharded: bool = True,
    dtype: Any = None,
) -> float | None:
    import torch

    def reduce_scatter(output: Any, input: Any, op: Any, **_: Any) -> None:
        output.copy_(input * op if isinstance(op, float) else input)

    collectives = {
        "_make_nccl_premul_sum": float,
        "reduce_scatter_tensor": reduce_scatter,
        "all_reduce": lambda tensor, op, **_: reduce_scatter(tensor, tensor, op),
    }
    config = Blank(
        average_in_collective=averages,
        gradient_reduce_div_fusion=fuses,
        data_parallel_sharding_strategy=_STRATEGY,
    )
    checks = dict.fromkeys(("_coalescing_manager", "_assert_shard_index_matches_group"), Inert())
    with contextlib.suppress(Unsupported), Trial(REDUCER, collectives, **checks) as trial:
        held, new = torch.ones(1, dtype=dtype), torch.ones(1, dtype=dtype)
        buffer = Blank(
            data=held,
            ddp_config=config,
            data_parallel_group=Blank(size=lambda: 1),
            gradient_scaling_factor=scale,
            is_data_distributed=is_sharded,
            fetch_bucket=lambda **_: Blank(data=new if is_sharded else held),
            get_shard_from_bucket=lambda bucket: bucket.data,
            get_shard_from_local_buffer=lambda: held,
        )
        groups = [Blank(sharding_strategy=_STRATEGY)]
        pipeline = trial.instance(
            target(BUFFERS, _CLASS),
            buffer=Blank(ddp_config=config, mp_policy=Blank(), parameter_groups=groups),
            get_fsdp_buffer=lambda _: buffer,
            bucket_status={},
            grad_reduce_queue=[],
        )
        trial.copy(reduce)(pipeline, [0], async_op=True)
        return float(held)
    return None
