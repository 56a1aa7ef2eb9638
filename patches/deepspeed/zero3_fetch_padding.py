"""Zero the padding of ZeRO-3's partitions, if weights are fetched by an all-reduce.

A weight whose size the ranks do not divide is padded, with whatever that memory held. The fetch
lays the padding over the start of the next weight, and adds the two. Partitions on NVMe are out of
reach, so they are fetched by an all-gather.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    live_instances,
    target,
)

from ._engine import UPSTREAM

_MODULE, _OPTION = "deepspeed.runtime.zero.partition_parameters", "use_all_reduce_for_fetch_params"


def _build(context: Context, wrapped: Any, init: Any, *args: Any, **kwargs: Any) -> None:
    """A model that exists already is partitioned before the option is read."""
    wrapped(init, *args, **kwargs)
    model = arguments(wrapped, init, *args, **kwargs).get("module")
    if model is not None and getattr(init, _OPTION, False):
        for weight in model.parameters():
            _clear_padding(context, init, weight)


def _partition(context: Context, wrapped: Any, init: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(init, *args, **kwargs)
    if getattr(init, _OPTION, False):
        _clear_padding(context, init, arguments(wrapped, init, *args, **kwargs)["param"])


def _clear_padding(context: Context, init: Any, weight: Any) -> None:
    if getattr(weight, "ds_tensor", None) is None or weight.ds_numel_aligned == weight.ds_numel:
        return
    if init.remote_device == "nvme":
        setattr(init, _OPTION, False)
    else:
        start = weight.ds_process_group.rank() * weight.ds_tensor.ds_numel
        weight.ds_tensor.data[max(0, weight.ds_numel - start) :].zero_()
    context.changed("fetched without their padding", 1)


def _catch_up(context: Context) -> None:
    """The optimizer may have copied the padding by now. An all-gather leaves it out."""
    for init in live_instances(target(_MODULE, "Init")):
        if getattr(init, _OPTION, False):
            setattr(init, _OPTION, False)
            context.note("apply() came late, so weights are fetched by an all-gather", log=True)


PATCH = Patch(
    name="zero3_fetch_padding",
    fault="Uninitialised memory is added to the start of a weight as it is fetched",
    trigger="ZeRO-3 with `stage3_use_all_reduce_for_fetch_params`, and a weight whose size the "
    "ranks do not divide",
    symptom=Symptom(("direction",), needs=("ZeRO-3",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(f"{UPSTREAM}/issues/8158",),
    package="deepspeed",
    affected=Releases("0.14.3", "0.19.3"),
    idempotent=True,
    hooks=(
        Hook(_MODULE, "Init.__init__", _build, takes=("module",)),
        Hook(_MODULE, "Init._zero_init_param", _partition, takes=("param",)),
    ),
    catch_up=_catch_up,
)
