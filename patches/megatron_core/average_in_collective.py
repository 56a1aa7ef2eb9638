"""Set `average_in_collective` to a value that gives the mean gradient, and check DDP's groups.

The value is, in order: the one passed to `apply()`, the one given in the config, and otherwise
True on classic DDP where that costs nothing. True is dropped wherever it would be wrong or crash.

The patch copies your config, so edit `model.ddp_config` after wrapping. `status()` has the reason.

Under Megatron-FSDP, True multiplies the experts' gradients by EP before 0.21, and with hybrid
sharding and per-token loss it divides all by the outer group's size. MindSpeed 0.16's FSDP needs
True, and a job with False and several micro-batches stops.

DDP raises `ValueError` if a process group would give wrong gradients, or cannot serve a trained
parameter's device. If you know that your layout is sound, skip the patch.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

from . import _ddp, _flag, _fsdp, _groups

_CONFIG_MODULE = "megatron.core.distributed.distributed_data_parallel_config"


def _fix_model(context: Context, model: Any) -> None:
    _ddp.look_at_if_late(context, model)
    _fsdp.finish_wrapper(context, model)


PATCH = Patch(
    name="average_in_collective",
    fault="Averaging in the collective scales Megatron-FSDP's gradients wrongly or crashes, and "
    "DDP accepts process groups that do not fit",
    trigger="The flag with Megatron-FSDP, per-token loss or fp32 accumulation; custom process "
    "groups",
    symptom=Symptom(("factor",), needs=("FSDP",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=("https://github.com/InfiniTensor/InfiniTrain/pull/214",),
    package="megatron-core",
    affected=Releases("0.16.1", "0.21.0"),
    idempotent=True,
    hooks=(
        Hook(_CONFIG_MODULE, "DistributedDataParallelConfig.__init__", _flag.on_config_init),
        Hook(_CONFIG_MODULE, "DistributedDataParallelConfig.__setattr__", _flag.on_config_setattr),
        Hook("megatron.core.parallel_state", "create_group", _groups.on_create_group),
        Hook(_ddp.MODULE, f"{_ddp.CLASS}.__init__", _ddp.on_init, takes=_ddp.ARGUMENTS),
        Hook(_fsdp.MODULE, _fsdp.INIT_BUFFERS, _fsdp.on_init_buffers, optional=True),
    ),
    fix_model=_fix_model,
    acts_on_sound_jobs=True,
)
