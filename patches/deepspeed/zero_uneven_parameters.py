"""Keep ZeRO from adding one parameter's gradient to another's, where ranks use different ones.

ZeRO packs the gradients that a rank has into a bucket, and reduces the buckets by place. If their
sizes differ between ranks, the job hangs. If not, it trains on sums of unrelated gradients.

Under ZeRO-1 without `overlap_comm`, the patch has every rank reduce every parameter, with zeros for
those that it did not use. Otherwise buckets leave during the backward pass, and cannot be mended.
There the ranks compare a hash of their buckets, in one small all-reduce before each update, and
stop if they differ. The host waits for that answer.
"""

import itertools
import weakref
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    agreement,
    overridden,
)

from ._engine import NEWEST, OLDEST, ZERO, ZERO3, ZERO3_MODULE, ZERO_MODULE
from ._zero import bucketed, give_zeros_if_unused

_HASH = "mcore_gradfix_hash"
"""On an optimizer, of what it has reduced in this step. It is of ints, so alike everywhere."""
_may_compare: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _reduces_after_backward(optimizer: Any) -> bool:
    return not (optimizer.partition_gradients or optimizer.overlap_comm)


def _reduce(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = _reduces_after_backward(optimizer) and not vars(optimizer).get("zenflow")
    if not is_plain or optimizer.dp_process_group.size() == 1:
        return wrapped(optimizer, *args, **kwargs)
    trained = itertools.chain(*optimizer.bit16_groups)
    unused = {each for each in trained if optimizer.get_gradient_for_reduction(each) is None}
    if not unused:
        return wrapped(optimizer, *args, **kwargs)
    context.changed_in(optimizer, "reduced though this rank did not use them", unused)
    gradient_of = optimizer.get_gradient_for_reduction

    def or_zeros(parameter: Any) -> Any:
        """One at a time, since each bucket's reduction frees its gradients."""
        if parameter in unused:
            unused.remove(parameter)
            give_zeros_if_unused(optimizer, parameter)
        return gradient_of(parameter)

    with overridden(optimizer, "get_gradient_for_reduction", or_zeros):
        return wrapped(optimizer, *args, **kwargs)


def _note(optimizer: Any, numbers: list[Any]) -> None:
    own = optimizer.__dict__
    own[_HASH] = hash((own.get(_HASH, 0), *numbers))


def _on_bucket(_: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer.partition_gradients or optimizer.overlap_comm:
        # Experts have groups of their own, in which every rank calls all that it holds.
        groups, dense = optimizer.real_dp_process_group, optimizer.dp_process_group
        _note(
            optimizer,
            [e[-1] for e in bucketed(optimizer, *args, **kwargs) if groups[e[0]] is dense],
        )
    return wrapped(optimizer, *args, **kwargs)


def _on_partition(
    _: Context, wrapped: Any, optimizer: Any, params_to_release: Any, grad_partitions: Any
) -> Any:
    # By place, since `ds_id` also counts the parameters of any model that only this rank built.
    dense = (each for each in params_to_release if getattr(each, "allreduce", True))
    places = (optimizer.grad_position[optimizer.get_param_id(each)] for each in dense)
    _note(optimizer, [(group, offset) for group, offset, _ in places])
    return wrapped(optimizer, params_to_release, grad_partitions)


def _step(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    is_mended = not hasattr(optimizer, "partition_grads") and _reduces_after_backward(optimizer)
    if not is_mended and _ranks_differ(optimizer, vars(optimizer).pop(_HASH, 0)):
        context.stop(
            "the ranks used different parameters, or used them in another order, so ZeRO has added "
            "unrelated gradients. Have each rank call every module that any does, with a dummy "
            "input if need be, or use ZeRO-1 without overlap_comm",
            at_once=True,
        )
    return wrapped(optimizer, *args, **kwargs)


def _ranks_differ(optimizer: Any, own: int) -> bool:
    import torch
    import torch.distributed as dist

    from deepspeed.accelerator import get_accelerator

    group: Any = optimizer.dp_process_group or dist.group.WORLD
    if group.size() == 1:
        return False
    if optimizer not in _may_compare:
        refusal = agreement.roll_call(dist.get_process_group_ranks(group), "buckets")
        _may_compare[optimizer] = refusal is None
    if not _may_compare[optimizer]:
        return False
    own %= 2**31
    device = get_accelerator().current_device_name()
    bounds = torch.tensor([own, -own], dtype=torch.int32, device=device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return bool(bounds.sum())


PATCH = Patch(
    name="zero_uneven_parameters",
    fault="Gradients of different parameters are added to each other",
    trigger="ZeRO-1, ZeRO-2 or ZeRO-3, with parameters that only some ranks use in a step",
    symptom=Symptom(("direction",), needs=("ZeRO-1|ZeRO-2|ZeRO-3",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    idempotent=True,  # a missing gradient becomes zeros, which upstream then reduces
    hooks=(
        Hook(ZERO_MODULE, f"{ZERO}.reduce_gradients", _reduce, takes=("pipeline_parallel",)),
        Hook(ZERO_MODULE, f"{ZERO}.reduce_ipg_grads", _on_bucket),
        Hook(ZERO_MODULE, f"{ZERO}.step", _step, takes=("closure",)),
        Hook(
            ZERO3_MODULE,
            f"{ZERO3}.partition_grads",
            _on_partition,
            takes=("params_to_release", "grad_partitions"),
        ),
        Hook(ZERO3_MODULE, f"{ZERO3}.step", _step, takes=("closure",)),
    ),
)
