"""Under ZeRO-3, start each parameter's running sum at its own first gradient of the step.

Upstream starts all sums in the first micro-batch. A parameter that sits that one out keeps the last
step's gradient, and under offload one that sits out the last is never handed over. From 0.18.5, a
micro-batch ends only at the engine's next forward pass, so a second `backward` overwrites the
first.
"""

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
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

from ._engine import OLDEST, ZERO3, ZERO3_MODULE
from ._zero import is_at_the_boundary

_ADD = f"{ZERO3}.partition_grads"


@dataclass
class _Sums:
    """Parameters, by their `ds_id`."""

    started: dict[int, Any] = field(default_factory=dict)
    """They have had a gradient in this step."""
    unpublished: dict[int, Any] = field(default_factory=dict)
    """Their sum has grown since the offloaded optimizer was given it."""
    stale: dict[int, Any] = field(default_factory=dict)
    """They still have an earlier step's sum."""


_sums: WeakKeyDictionary[Any, _Sums] = WeakKeyDictionary()


@trial_of(ZERO3_MODULE, _ADD)
def _examine(add: Any) -> Examination:
    """Tried on a weight's first gradient, 1, in the second micro-batch. The last step left 2."""
    import torch

    with Trial(_ADD, {"get_rank": lambda *_, **__: 0}, get_accelerator=Inert()) as trial:
        total = torch.full((1,), 2, dtype=torch.float32)
        optimizer = trial.instance(
            target(ZERO3_MODULE, ZERO3),
            **{f"_{ZERO3}__param_id_to_grad_partition": [total]},
            **{f"_offload_{name}_param_ids": set() for name in ("boundary", "grad_set", "copied")},
            _get_param_partition_rank=lambda _: 0,
            gradient_accumulation_dtype=torch.float32,
            micro_step_id=1,
        )
        weight = Blank(ds_id=0, ds_numel=1, partition_numel=lambda: 1)
        trial.copy(add)(optimizer, [weight], [torch.ones_like(total)])
    if float(total) == 1:
        return fixed("this release starts each parameter's sum by itself")
    if float(total) == 3:
        return faulty("a weight's first gradient is added to the last step's sum")
    return unknown(f"{_ADD} accumulates in a way that we do not know")


def _is_ours(optimizer: Any) -> bool:
    """A subclass such as SuperOffload's accumulates in a way of its own."""
    return type(optimizer).partition_grads is target(ZERO3_MODULE, _ADD)


def _add(
    context: Context, wrapped: Any, optimizer: Any, params_to_release: Any, grad_partitions: Any
) -> Any:
    if not _is_ours(optimizer):
        return wrapped(optimizer, params_to_release, grad_partitions)
    sums = _sums.get(optimizer) or _sums.setdefault(optimizer, _Sums())
    bucket = {parameter.ds_id: parameter for parameter in params_to_release}
    by_kind: dict[bool, list[tuple[Any, Any]]] = {}
    for pair in zip(params_to_release, grad_partitions, strict=False):
        by_kind.setdefault(pair[0].ds_id in sums.started, []).append(pair)
    buffers = []
    for adds, pairs in by_kind.items():
        if adds != bool(optimizer.micro_step_id):
            _report(context, optimizer)
        with overridden(optimizer, "micro_step_id", int(adds)):
            buffers += wrapped(optimizer, *map(list, zip(*pairs, strict=True)))
    sums.started |= bucket
    if optimizer.offload_optimizer and not is_at_the_boundary(optimizer):
        sums.unpublished |= bucket
    elif sums.unpublished:
        for key in bucket:
            sums.unpublished.pop(key, None)
    return buffers


def _epilogue(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(optimizer, *args, **kwargs)
    if optimizer in _sums and is_at_the_boundary(optimizer):
        _settle(context, optimizer)
    return result


def _settle(context: Context, optimizer: Any) -> None:
    """A gradient of zero replaces a stale sum, and has an unpublished one handed over."""
    import torch

    from deepspeed.accelerator import get_accelerator

    sums, accelerator = _sums[optimizer], get_accelerator()
    stale = {key: each for key, each in sums.stale.items() if key not in sums.started}
    sums.stale = {}
    if not (left_out := stale | sums.unpublished):
        return
    _report(context, optimizer)
    device, dtype = accelerator.current_device_name(), optimizer.gradient_accumulation_dtype
    for parameter in left_out.values():
        zeros = torch.zeros(parameter.partition_numel(), dtype=dtype, device=device)
        parameter.grad = torch.empty_like(parameter)  # on a GPU, upstream records its stream
        optimizer.partition_grads([parameter], [zeros])
        parameter.grad = None
    for key in stale:  # or it would be zeroed again in every step
        del sums.started[key]
    if not accelerator.resolves_data_dependency():  # the test for an overflow runs on that stream
        optimizer.reduce_and_partition_stream.wait_stream(accelerator.current_stream())


def _start_anew(_: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Where upstream counts its micro-batches from zero again."""
    if sums := _sums.get(optimizer):
        _sums[optimizer] = _Sums(stale=sums.stale | sums.started)
    return wrapped(optimizer, *args, **kwargs)


def _report(context: Context, optimizer: Any) -> None:
    context.changed_in(optimizer, "summed over exactly this step", optimizer.module.parameters())


PATCH = Patch(
    name="zero3_running_sum",
    fault="The last step's gradient is applied again, or micro-batches are lost",
    trigger="ZeRO-3 with parameters that some micro-batches do not use. From 0.18.5, also two "
    "backward calls with no forward pass of the engine between them",
    symptom=Symptom(("direction",), needs=("ZeRO-3",)),
    harm=Harm.MICRO_BATCHES,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, "0.19.9"),
    examine=_examine,
    hooks=(
        Hook(ZERO3_MODULE, _ADD, _add, takes=("params_to_release", "grad_partitions")),
        Hook(ZERO3_MODULE, f"{ZERO3}.independent_gradient_partition_epilogue", _epilogue),
        Hook(ZERO3_MODULE, f"{ZERO3}._pre_step", _start_anew),
        Hook(ZERO3_MODULE, f"{ZERO3}.zero_grad", _start_anew),
    ),
)
