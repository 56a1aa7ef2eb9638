"""Under ZeRO-1 or ZeRO-2 with optimizer offload, follow where each parameter's running sum is.

Upstream goes by the number of the micro-batch, which assumes that every parameter has a gradient
in each. From 0.15.2 to 0.18.9 it also stores only the first. A parameter that sits a micro-batch
out gets the last step's gradient again, or loses this step's.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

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
    overridden,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Inert, Trial, trial_of

from ._engine import OLDEST, UPSTREAM, ZERO, ZERO_MODULE, Off
from ._zero import Boundary, is_at_the_boundary, sums_in_a_buffer

_ACCUMULATE, _COPY = "async_accumulate_grad_in_cpu_via_gpu", f"{ZERO}.copy_grads_in_partition"
_EPILOGUE = f"{ZERO}.independent_gradient_partition_epilogue"


@dataclass
class _Sums:
    """The parameters whose sum for this step is in each place."""

    stored: dict[Any, None] = field(default_factory=dict)
    """In upstream's accumulator on the host. Ordered, so that ranks work alike."""
    published: set[Any] = field(default_factory=set)
    """In the fp32 partition, where the optimizer reads it."""
    stale: set[Any] = field(default_factory=set)
    """The fp32 partition still has an earlier step's."""


_sums: WeakKeyDictionary[Any, _Sums] = WeakKeyDictionary()


@contextlib.contextmanager
def _second_micro_batch(**attributes: Any) -> Iterator[tuple[Trial, Any, Any]]:
    """One weight, with a gradient of 1. The last step left 2 in its accumulator."""
    import torch

    with Trial(_COPY, get_accelerator=Inert()) as trial:
        weight = torch.zeros(1, dtype=torch.float32)
        weight.grad = torch.ones_like(weight)
        sets = ("accumulated", "partition_only", "unpublished")
        defaults = {
            **{f"_offload_{name}_param_ids": set() for name in sets},
            "_get_param_group_idx": Inert(),
            "_use_compact_grad_partition_buffer": Off(),
            "_record_offload_copy": Inert(),
            "cpu_offload": True,
            "micro_step_id": 1,
            "gradient_accumulation_steps": 4,
            "is_gradient_accumulation_boundary": Boundary(False),
            "get_param_id": lambda _: 0,
            "grad_position": [[0, 0, 0, 1]],
            "temp_grad_buffer_for_gpu_offload": torch.zeros_like(weight),
            "accumulated_grads_in_cpu": {0: weight + 2},
        }
        yield trial, trial.instance(target(ZERO_MODULE, ZERO), **defaults | attributes), weight


@trial_of(ZERO_MODULE, _COPY)
def _examine(copy: Any) -> Examination:
    import torch

    left = torch.full((1,), 2, dtype=torch.float32)
    with _second_micro_batch(_get_cpu_offload_accumulator_slice=lambda _: left) as (trial, *call):
        trial.copy(copy)(*call)
        total = float(call[1].grad)
    if total == 1:
        return fixed("this release follows each parameter's sum by itself")
    if total == 3:
        return faulty("the last step's sum is added to a weight's first gradient")
    return unknown(f"{_COPY} accumulates in a way that we do not know")


@trial_of(ZERO_MODULE, f"{ZERO}.{_ACCUMULATE}")
def _stores_after_adding(accumulate: Any) -> bool:
    with _second_micro_batch() as (trial, optimizer, weight):
        trial.copy(accumulate)(optimizer, weight)
        return float(optimizer.accumulated_grads_in_cpu[0]) == 3


def _is_ours(optimizer: Any) -> bool:
    """ZenFlow's subclasses offload in a way of their own."""
    return bool(optimizer.cpu_offload and not vars(optimizer).get("zenflow"))


def _published(optimizer: Any, parameter: Any) -> tuple[Any, int]:
    """This rank's part of its gradient in the fp32 partition, and where in the gradient that is."""
    group, start, offset, length = optimizer.grad_position[optimizer.get_param_id(parameter)]
    partition = optimizer.single_partition_of_fp32_groups[group].grad
    return partition.view(-1).narrow(0, offset, length), start


def _accumulate(optimizer: Any, parameter: Any, adds: bool) -> None:
    """Upstream's helper adds the stored sum to the gradient, or stores the gradient."""
    with overridden(optimizer, "micro_step_id", int(adds)):
        getattr(optimizer, _ACCUMULATE)(parameter)


def _copy(
    context: Context, wrapped: Any, optimizer: Any, param: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _is_ours(optimizer):
        return wrapped(optimizer, param, *args, **kwargs)
    sums, is_last = _sums.setdefault(optimizer, _Sums()), is_at_the_boundary(optimizer)
    if param in sums.published or param in sums.stored:
        _report(context, optimizer)
    if not sums_in_a_buffer(optimizer, optimizer.grad_position[optimizer.get_param_id(param)][0]):
        _bring_up_to_date(optimizer, param, sums, is_last)
    if is_last:
        sums.stored.pop(param, None)
        sums.published.add(param)
    else:
        sums.stored[param] = None
        sums.published.discard(param)
    with overridden(optimizer, _ACCUMULATE, Inert()):
        return wrapped(optimizer, param, *args, **kwargs)


def _bring_up_to_date(optimizer: Any, parameter: Any, sums: _Sums, is_last: bool) -> None:
    """The gradient becomes the sum so far, which is stored unless it is about to be published."""
    is_stored = False
    if parameter in sums.stored:
        _accumulate(optimizer, parameter, adds=True)
        is_stored = _stores_after_adding()
    elif parameter in sums.published:
        earlier, start = _published(optimizer, parameter)
        grad = optimizer.get_param_gradient_attribute(parameter).data.view(-1)
        grad.narrow(0, start, len(earlier)).add_(earlier.to(grad.device, non_blocking=True))
    if not is_last and not is_stored:
        _accumulate(optimizer, parameter, adds=False)


def _epilogue(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(optimizer, *args, **kwargs)
    if optimizer in _sums and is_at_the_boundary(optimizer):
        _settle(context, optimizer)
    return result


def _settle(context: Context, optimizer: Any) -> None:
    """For the parameters that had no gradient in the last micro-batch."""
    import torch

    sums = _sums[optimizer]
    for parameter in [*sums.stored]:
        parameter.grad = torch.zeros_like(parameter)
        optimizer.copy_grads_in_partition(parameter)
    for parameter in sums.stale - sums.published:
        _report(context, optimizer)
        _published(optimizer, parameter)[0].zero_()
    sums.stale.clear()


def _after_step(_: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A step that is skipped for an overflow comes here too."""
    if sums := _sums.get(optimizer):
        _sums[optimizer] = _Sums(stale={*sums.stale, *sums.published, *sums.stored})
    return wrapped(optimizer, *args, **kwargs)


def _report(context: Context, optimizer: Any) -> None:
    parameters = (each for group in optimizer.params_in_partition for each in group)
    context.changed_in(optimizer, "summed on the host over exactly this step", parameters)


PATCH = Patch(
    name="offload_running_sum",
    fault="Micro-batches are lost, or the last step's gradient is applied again",
    trigger="ZeRO-2 with optimizer offload and accumulation, from 0.15.2 to 0.18.9. On the others, "
    "ZeRO-1 or ZeRO-2 with offload and unused parameters, or several backward calls",
    symptom=Symptom(("direction",), needs=("offloaded", "ZeRO-1|ZeRO-2")),
    harm=Harm.MICRO_BATCHES,
    upstream=(f"{UPSTREAM}/pull/7967", f"{UPSTREAM}/pull/7981"),
    package="deepspeed",
    affected=Releases(OLDEST, "0.19.9"),
    examine=_examine,
    hooks=(
        Hook(ZERO_MODULE, _COPY, _copy, takes=("param",)),
        Hook(ZERO_MODULE, _EPILOGUE, _epilogue),
        Hook(ZERO_MODULE, f"{ZERO}.reset_cpu_buffers", _after_step),
    ),
)
