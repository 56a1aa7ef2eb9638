"""In fp16 under ZeRO, rescale Muon's momentum when the loss scale changes.

The momentum is a sum of gradients that still carry the scale. After each change, it counts twice or
half as much as it should, until it has decayed.

With `torch_autocast` in fp16, ZeRO divides Muon's update by that scale, so the job stops.
"""

from typing import Any

from mcore_gradfix.frameworks.deepspeed import is_muon
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    fixed,
    require_as_measured,
    target,
)

from ._engine import ENGINE_MODULE, NEWEST, UPDATE, ZERO, ZERO3, ZERO3_MODULE, ZERO_MODULE
from ._muon import FIRST_SOUND, KERNEL_MODULE, matrices

_UNSCALES_AFTERWARDS = f"{ZERO}._muon_update_lacks_loss_scale"
_ORTHOGONALISING = {
    ZERO_MODULE: {f"{ZERO}._get_flat_partition_unpadded": "cd1aa1a08c-8a2354"},
    ZERO3_MODULE: {f"{ZERO3}._muon_update_sub_group": "d5e84cfbc2 1fad73f2c5"},
}


def _examine() -> Examination:
    if target(ZERO_MODULE, _UNSCALES_AFTERWARDS) is None:
        return fixed("this release does not run Muon on scaled gradients and then scale its update")
    for module, functions in _ORTHOGONALISING.items():
        require_as_measured(module, functions)
    return faulty("Muon runs on gradients that carry the loss scale")


def _update(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = engine.optimizer
    if not is_muon(engine.basic_optimizer) or not _sums_scaled_gradients(optimizer):
        return wrapped(engine, *args, **kwargs)
    before = optimizer.loss_scale
    result = wrapped(engine, *args, **kwargs)
    if (factor := optimizer.loss_scale / before) != 1:
        for state in engine.basic_optimizer.state.values():
            if (momentum := state.get("momentum_buffer")) is not None:
                momentum.mul_(factor)
        context.note("Muon's momentum follows the loss scale", log=True)
    return result


def _sums_scaled_gradients(optimizer: Any) -> bool:
    """With offload, upstream takes the scale off first."""
    own = vars(optimizer)
    is_offloaded = own.get("cpu_offload") or own.get("offload_optimizer")
    return type(optimizer).__name__ in (ZERO, ZERO3) and not is_offloaded


def _fix_model(context: Context, engine: Any) -> None:
    if matrices(engine) and vars(engine.optimizer).get("torch_autocast_gradscaler"):
        context.stop(
            "with torch_autocast in fp16, ZeRO divides Muon's update by the loss scale. Use "
            "bfloat16 there, or DeepSpeed's own fp16"
        )


PATCH = Patch(
    name="muon_loss_scale",
    fault="Muon's momentum counts twice or half as much after each change of the loss scale",
    trigger="Muon in fp16 under ZeRO, without offload",
    harm=Harm.FEW_UPDATES_OFF,
    upstream=(),
    package="deepspeed",
    affected=Releases(FIRST_SOUND, NEWEST),
    modules=(ZERO_MODULE, ZERO3_MODULE, KERNEL_MODULE),
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, UPDATE, _update, takes=("lr_kwargs",)),),
    fix_model=_fix_model,
)
