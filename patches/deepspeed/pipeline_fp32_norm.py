"""Without ZeRO, clip an fp32 pipeline by the norm of all its stages.

Upstream takes each stage after the first for a tensor-parallel replica of it, and leaves it out.
"""

from types import SimpleNamespace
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

from ._engine import ENGINE_MODULE, NEWEST, OLDEST
from ._norm import CLIP, CLIP_BY_NORM, UTILITIES, clip_by_true_norm, trial_of_clipping


@trial_of(UTILITIES, CLIP_BY_NORM)
def _examine(clip: Any) -> Examination:
    """Tried on the second stage."""
    grid = SimpleNamespace(
        get_model_parallel_rank=lambda: 1,
        get_slice_parallel_rank=lambda: 0,
        get_model_parallel_group=Inert(),
    )
    with trial_of_clipping(groups=Blank(_get_data_parallel_group=Inert())) as (trial, weight):
        norm = float(trial.copy(clip)([weight], 1.0, mpu=grid))
    if norm == 3:
        return fixed("this release counts every stage")
    if norm == 0:
        return faulty("the norm leaves the second stage out")
    return unknown(f"{CLIP_BY_NORM} counts pipeline stages in a way that we do not know")


def _clip(context: Context, wrapped: Any, engine: Any) -> Any:
    if not engine.pipeline_parallelism or engine.num_stages == 1:
        return wrapped(engine)
    context.changed_in(engine, "clipped by the norm of all stages", engine.module.parameters())
    return clip_by_true_norm(engine)


PATCH = Patch(
    name="pipeline_fp32_norm",
    fault="The clipping norm counts the first pipeline stage alone",
    trigger="The pipeline engine in fp32 with ZeRO-0 and clipping",
    symptom=Symptom(("norm",), needs=("ZeRO-0",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    modules=(UTILITIES,),
    examine=_examine,
    hooks=(Hook(ENGINE_MODULE, CLIP, _clip),),
)
