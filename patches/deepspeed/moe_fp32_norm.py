"""Without ZeRO, clip an fp32 MoE model by the norm of all its experts.

Each rank takes the norm of the experts that it holds, and upstream averages those norms.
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
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Inert, trial_of

from ._engine import ENGINE_MODULE, OLDEST, UPSTREAM
from ._norm import (
    CLIP,
    CLIP_BY_NORM,
    UTILITIES,
    clip_by_true_norm,
    is_split_over_experts,
    trial_of_clipping,
)


@trial_of(UTILITIES, CLIP_BY_NORM)
def _examine(clip: Any) -> Examination:
    """Tried on an expert with a norm of 3, where that of all the experts is 5."""
    groups = Blank(
        _EXPERT_PARALLEL_GROUP={"experts": None},
        **dict.fromkeys(("_clone_world_group", "_get_data_parallel_group"), Inert()),
    )
    over_all = {"get_norm_with_moe_layers": lambda *_, **__: 5.0}
    with trial_of_clipping(groups=groups, **over_all) as (trial, weight):
        vars(weight).update(allreduce=False, group_name="experts")
        norm = float(trial.copy(clip)([weight], 1.0))
    if norm == 5:
        return fixed("this release counts every rank's experts")
    if norm == 3:
        return faulty("the norm has this rank's experts alone")
    return unknown(f"{CLIP_BY_NORM} counts experts in a way that we do not know")


def _clip(context: Context, wrapped: Any, engine: Any) -> Any:
    if not (engine.has_moe_layers and is_split_over_experts(engine.module.parameters())):
        return wrapped(engine)
    context.changed_in(engine, "clipped by the norm of all experts", engine.module.parameters())
    return clip_by_true_norm(engine)


PATCH = Patch(
    name="moe_fp32_norm",
    fault="The clipping norm counts one rank's experts",
    trigger="ZeRO-0 in fp32 with expert parallelism and clipping",
    symptom=Symptom(("norm",), needs=("ZeRO-0",)),
    harm=Harm.WRONG_NORM,
    upstream=(f"{UPSTREAM}/issues/8475",),
    package="deepspeed",
    affected=Releases(OLDEST, "0.19.9"),
    modules=(UTILITIES,),
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, CLIP, _clip),),
)
