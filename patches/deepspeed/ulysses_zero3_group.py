"""Partition ZeRO-3's parameters over the ranks that its gradients are partitioned over.

Given an `mpu` and a model built without `zero.Init`, DeepSpeed partitions parameters over the
data-parallel ranks, and gradients over those and the Ulysses ranks. Each rank then updates its
part of a parameter with some other part of the gradient.

The patch partitions both alike. If your own `zero.Init` has a group without the Ulysses ranks, it
stops the job. **It refuses an affected job's checkpoint**, whose weights were updated with the
gradients of other elements. Start again from the initial weights.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    GradfixError,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    live_instances,
    target,
)

from ._engine import ZERO3, ZERO3_MODULE

_MODULE, _CLASS = "deepspeed.runtime.zero.parameter_offload", "DeepSpeedZeRoOffload"


class _WithSequenceRanks:
    """A view of the user's `mpu`, which is shared and must keep its own answers."""

    def __init__(self, mpu: Any) -> None:
        self._mpu = mpu
        self.get_data_parallel_group = mpu.get_sequence_data_parallel_group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mpu, name)


def _groups_differ(mpu: Any) -> bool:
    getters = ("get_data_parallel_group", "get_sequence_data_parallel_group")
    if not all(hasattr(mpu, getter) for getter in getters):
        return False
    return _size(mpu.get_data_parallel_group()) < _size(mpu.get_sequence_data_parallel_group())


def _size(group: Any) -> int:
    import torch

    return torch.distributed.get_world_size(group)  # `None` is the world


def _convert(context: Context, wrapped: Any, offload: Any, *args: Any, **kwargs: Any) -> None:
    given = arguments(wrapped, offload, *args, **kwargs)
    module, mpu = given["module"], given.get("mpu")
    if not _groups_differ(mpu):
        wrapped(offload, *args, **kwargs)
        return
    is_ours_to_partition = not any(hasattr(p, "ds_id") for p in module.parameters())
    call_with(wrapped, {"mpu": _WithSequenceRanks(mpu)}, offload, *args, **kwargs)
    if count := _count_misfits(module, mpu):
        context.stop(
            f"{count} parameters were partitioned without the Ulysses ranks, so ranks would "
            "diverge. Give zero.Init the sequence-data-parallel group"
        )
    elif is_ours_to_partition:
        what = "partitioned over Ulysses ranks too (ranks would diverge)"
        context.changed_in(offload, what, module.parameters())


def _count_misfits(module: Any, mpu: Any) -> int:
    data_ranks = _size(mpu.get_data_parallel_group())
    return sum(
        p.requires_grad
        and getattr(p, "allreduce", True)
        and _size(p.ds_process_group) == data_ranks
        for p in module.parameters()
    )


def _catch_up(context: Context) -> None:
    mpu = target("deepspeed.utils.groups", "mpu")
    for offload in live_instances(target(_MODULE, _CLASS)):
        if _groups_differ(mpu) and (count := _count_misfits(offload.module, mpu)):
            what = f"{count} parameters are partitioned without the Ulysses ranks"
            context.too_late(what, before="deepspeed.initialize")


def _load(
    context: Context, wrapped: Any, optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    saved = [each.numel() for each in state_dict.get("fp32_flat_groups") or ()]
    own = [each.numel() for each in optimizer.fp32_partitioned_groups_flat]
    if context.changes and sum(saved) > 1.5 * sum(own):  # they were cut for half the ranks or fewer
        raise GradfixError(
            f"{context.name}: this checkpoint was written without the patch, so its weights were "
            "updated with the gradients of other elements, and its partitions have another size. "
            "Start again from the initial weights. To go on with the fault, use "
            f"apply(skip={context.name!r}) or MCORE_GRADFIX_SKIP={context.name}"
        )
    return wrapped(optimizer, state_dict, *args, **kwargs)


PATCH = Patch(
    name="ulysses_zero3_group",
    fault="Parameters and gradients are partitioned over different ranks, which then diverge",
    trigger="Ulysses through an mpu, with ZeRO-3 and a model built without zero.Init",
    symptom=Symptom(("direction", "replicas"), needs=("SP", "ZeRO-3")),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.14.2", "0.20.4"),
    idempotent=True,
    hooks=(
        Hook(_MODULE, f"{_CLASS}._convert_to_zero_parameters", _convert, takes=("module", "mpu")),
        Hook(ZERO3_MODULE, f"{ZERO3}._rigid_load_state_dict", _load, takes=("state_dict",)),
    ),
    catch_up=_catch_up,
)
