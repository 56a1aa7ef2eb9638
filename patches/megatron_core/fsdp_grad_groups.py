"""Megatron-FSDP reduces two kinds of group wrongly, with or without `average_in_collective`.

A shard group of one rank, as experts have when EP spans all ranks, gets an unsharded gradient
buffer but is still reduced after every micro-batch. What has accumulated is then scaled again,
and in 0.16 added to itself. Marking the buffer as sharded gives it the path of any other size.

0.16 has no expert mesh under hybrid sharding, and mixes different experts. That is refused.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    is_as_measured,
    live_instances,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from ._experts import is_split_unlike_dense_layers
from ._fsdp import CLASS, INIT_BUFFERS, MODULE, has_expert_mesh
from ._fsdp_trial import REDUCER, after_a_reduction

_REDUCED_EVERY_BACKWARD = ("optim_grads", "optim_grads_params")
_IS_REDUCED = f"{CLASS}._reduces_grad_every_backward"
# Its hooks decide when a buffer is reduced. These are of 0.16, 0.17, 0.18 and 0.19.
_HOOKS = (
    f"{CLASS}._register_fsdp_hooks",
    "86ed20e021-b5fadc",
    "c59b2a0a6c-b5fadc",
    "e7e9ff22e6-b5fadc",
    "20acc64ec2-b5fadc",
)


def _examine() -> Examination:
    if target(MODULE, _IS_REDUCED) and not _reduces_one_rank_every_backward():
        return fixed("this release reduces an unsharded buffer only once")
    if after_a_reduction(0.25, is_sharded=False) in (None, 1):
        return unknown(f"{REDUCER} is not known to scale an unsharded buffer again")
    return faulty("each reduction scales what an unsharded buffer has accumulated")


@trial_of(MODULE, _IS_REDUCED)
def _reduces_one_rank_every_backward(is_reduced: Any) -> bool:
    import torch

    with Trial(_IS_REDUCED) as trial:
        parameter = torch.ones(1, requires_grad=True)
        buffer = Blank(data_parallel_group=Blank(size=lambda: 1))
        fsdp = trial.instance(
            target(MODULE, CLASS),
            param_and_grad_buffer=Blank(
                param_to_param_group={parameter: 0},
                parameter_groups=[Blank(sharding_strategy=_REDUCED_EVERY_BACKWARD[0])],
            ),
            grad_reduce_pipeline=Blank(get_fsdp_buffer=lambda _: buffer),
        )
        return bool(trial.copy(is_reduced)(fsdp, parameter))


def _on_init_buffers(context: Context, wrapped: Any, fsdp: Any, *args: Any, **kwargs: Any) -> Any:
    if problem := _mixes_experts(fsdp):
        raise ValueError(f"Megatron-FSDP would compute wrong gradients: {problem}")
    result = wrapped(fsdp, *args, **kwargs)
    _shard_one_rank_buffers(context, fsdp)
    return result


def _mixes_experts(fsdp: Any) -> str | None:
    config = getattr(fsdp.module, "config", None)
    if not getattr(config, "num_moe_experts", None) or has_expert_mesh(fsdp):
        return None
    if not fsdp.dist_index.use_hybrid_fsdp or not is_split_unlike_dense_layers(config):
        return None
    return (
        "with hybrid sharding this release reduces experts as if they were dense; set "
        "num_distributed_optimizer_instances=1, or use megatron-core 0.18.2 or later"
    )


def _shard_one_rank_buffers(context: Context, fsdp: Any) -> None:
    strategy = fsdp.ddp_config.data_parallel_sharding_strategy
    if strategy not in _REDUCED_EVERY_BACKWARD:
        return
    pipeline = fsdp.grad_reduce_pipeline
    adds_to_itself = after_a_reduction(None, is_sharded=False) != 1
    for number, group in enumerate(fsdp.param_and_grad_buffer.parameter_groups):
        buffer = pipeline.get_fsdp_buffer(number)
        if buffer is None or buffer.is_data_distributed or buffer.data_parallel_group.size() > 1:
            continue
        if not adds_to_itself and buffer.gradient_scaling_factor in (None, 1):
            continue
        if not is_as_measured(MODULE, *_HOOKS):
            context.give_up(f"{_HOOKS[0]} may reduce a one-rank shard group more than once")
            return
        buffer.is_data_distributed = True
        what = "on a one-rank shard group reduced once for each micro-batch (was repeated)"
        context.changed(what, len(group.params))


def _catch_up(context: Context) -> None:
    for fsdp in live_instances(target(MODULE, CLASS)):
        _shard_one_rank_buffers(context, fsdp)
        if problem := _mixes_experts(fsdp):
            context.stop(f"Megatron-FSDP computes wrong gradients: {problem}")


PATCH = Patch(
    name="fsdp_grad_groups",
    fault="Megatron-FSDP scales gradients wrongly on a one-rank shard group, and mixes experts "
    "under hybrid sharding",
    trigger="Megatron-FSDP where EP spans all ranks, or hybrid sharding with EP",
    symptom=Symptom(("factor", "direction"), needs=("FSDP",), tensors=("*.experts.*",)),
    harm={Harm.FACTOR_ON_SOME: "", Harm.WRONG_GRADIENTS: "where it refuses the job"},
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.1", "0.19.2"),
    examine=_examine,
    hooks=(Hook(MODULE, INIT_BUFFERS, _on_init_buffers),),
    catch_up=_catch_up,
)
