"""Before 0.19.8, give Muon whole reduced gradients, and stop a job in which it is not Muon.

Up to 0.19.2, a rank of ZeRO-1 or ZeRO-2 orthogonalises a matrix of which only its own partition is
reduced. The patch turns `reduce_scatter` off, so gradients are all-reduced.

These jobs stop, since only an upgrade mends them:

- ZeRO-0, or ZeRO-1 in bf16 with an fp32 sum, up to 0.19.6: the update is plain SGD.
- An offloaded optimizer under ZeRO-1 or ZeRO-2: the update is plain SGD.
- fp16 under ZeRO: the update is divided by the loss scale.
- ZeRO-3 with accumulation: each micro-batch is orthogonalised alone.
- ZeRO-1 and ZeRO-2 on 0.19.7: the momentum of all but one matrix on each rank is lost.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    faulty,
    fixed,
    is_as_measured,
    unknown,
)
from mcore_gradfix.patching.introspection import installed_version

from ._engine import UPSTREAM, ZERO, ZERO3, ZERO_MODULE
from ._muon import FIRST, UPGRADE, matrices

_AFFECTED = Releases(FIRST, "0.19.7")
_STEP = f"{ZERO}.step"
_OLD_STEPS = ("785433d601", "d4080a869c", "2ccfbed2da")
_STEP_OF_0_19_7 = "4c769e3691"
_PARTLY_REDUCED = Releases(FIRST, "0.19.2")


def _examine() -> Examination:
    if is_as_measured(ZERO_MODULE, _STEP, *_OLD_STEPS, _STEP_OF_0_19_7):
        return faulty("ZeRO's step is that of a release in which Muon is only partly there")
    if (installed_version("deepspeed") or "") in _AFFECTED:
        return unknown(f"{_STEP} is not the code in which the fault was measured")
    return fixed("ZeRO's step is from before Muon, or from after its repair")


def _fault(engine: Any) -> str | None:
    optimizer = engine.optimizer
    kind, is_0_19_7 = type(optimizer).__name__, is_as_measured(ZERO_MODULE, _STEP, _STEP_OF_0_19_7)
    if kind not in (ZERO, ZERO3):
        return None if is_0_19_7 else "is plain SGD without ZeRO's own optimizer"
    if engine.fp16_enabled() or vars(optimizer).get("torch_autocast_gradscaler"):
        return "has its update divided by the loss scale in fp16"
    if kind == ZERO3:
        accumulates = engine.gradient_accumulation_steps() > 1
        return "orthogonalises each micro-batch alone under ZeRO-3" if accumulates else None
    if optimizer.cpu_offload:
        return "is plain SGD with an offloaded optimizer"
    if is_0_19_7:
        return "loses its momentum under ZeRO-1 and ZeRO-2"
    if _is_partly_reduced(optimizer) and optimizer.has_moe_layers:
        return "gets partly reduced gradients in a MoE model"
    return None


def _is_partly_reduced(optimizer: Any) -> bool:
    return (
        type(optimizer).__name__ == ZERO
        and optimizer.reduce_scatter
        and optimizer.dp_process_group.size() > 1
        and (installed_version("deepspeed") or "") in _PARTLY_REDUCED
    )


def _fix_model(context: Context, engine: Any) -> None:
    if not (weights := matrices(engine)):
        return
    if fault := _fault(engine):
        context.stop(f"in this release, Muon {fault}. {UPGRADE}")
    elif _is_partly_reduced(engine.optimizer):
        engine.optimizer.reduce_scatter = False
        context.changed("all-reduced, so that Muon gets whole gradients", len(weights))


PATCH = Patch(
    name="muon_old_releases",
    fault="Muon gets a partly reduced matrix, is plain SGD, or takes a step of another size",
    trigger="Muon, in nearly every configuration",
    harm=Harm.WRONG_UPDATE,
    upstream=tuple(f"{UPSTREAM}/issues/{n}" for n in (7807, 8441, 8442, 8443, 8463)),
    package="deepspeed",
    affected=_AFFECTED,
    modules=(ZERO_MODULE,),
    examine=_examine,
    fix_model=_fix_model,
)
