"""Divide dense gradients by the data-parallel size alone, as ZeRO-1 and sparse gradients do.

Ulysses ranks each hold a part of one sample's gradient, so they are to be summed. The engine's
own all-reduce averages over them as well.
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
    Unsupported,
    defined,
    faulty,
    fixed,
    parameter_names,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._trials import RANKS, on_alike_ranks, reducing_engine, weight_of

_MODULE, _CLASS = "deepspeed.runtime.engine", "DeepSpeedEngine"
_ALL_REDUCE = f"{_CLASS}.allreduce_bucket"


@trial_of(_MODULE, _ALL_REDUCE)
def _examine(_: Any) -> Examination:
    """Tried on Ulysses pairs, in which each rank has a gradient of 1."""
    with on_alike_ranks(_ALL_REDUCE) as trial:
        weight = weight_of(grad=1)
        pairs = {"sequence_parallel_size": 2, "dp_world_size": RANKS // 2}
        reducing_engine(trial, {"weight": weight}, **pairs).allreduce_gradients()
    if float(weight.grad) == 2:
        return fixed("this release divides by the data-parallel size alone")
    if float(weight.grad) == 1:
        return faulty("the all-reduce averages over Ulysses ranks")
    return unknown(f"{_ALL_REDUCE} has a divisor that we do not know")


def _probe() -> None:
    known = ["self", "bucket", "dp_group", "dp_world_size"]
    if parameter_names(defined(_MODULE, _ALL_REDUCE)) not in (known, known[:-1]):
        raise Unsupported(f"{_ALL_REDUCE} has parameters that we do not know")


def _allreduce_bucket(
    context: Context,
    wrapped: Any,
    engine: Any,
    bucket: Any,
    dp_group: Any,
    dp_world_size: Any = None,
) -> Any:
    if dp_world_size is not None:  # as for experts
        return wrapped(engine, bucket, dp_group, dp_world_size)
    if not _averages_over_the_sequence(engine, dp_group):
        return wrapped(engine, bucket, dp_group)

    sp = engine.sequence_parallel_size
    dense = (p for p in engine.module.parameters() if getattr(p, "allreduce", True))
    context.changed_in(engine, f"summed over Ulysses ranks, not averaged (removed /{sp})", dense)
    if "dp_world_size" in parameter_names(wrapped):
        return wrapped(engine, bucket, dp_group, engine.dp_world_size)
    return wrapped(engine, bucket, dp_group).mul_(sp)


def _averages_over_the_sequence(engine: Any, group: Any) -> bool:
    sp = getattr(engine, "sequence_parallel_size", 1)
    return bool(
        sp > 1
        and not engine.pipeline_parallelism  # it reduces over the data-parallel ranks alone
        and group is engine.seq_data_parallel_group
        and group.size() == engine.dp_world_size * sp
        and (engine.gradient_average or not engine.postscale_gradients())
    )


PATCH = Patch(
    name="ulysses_zero0_scale",
    fault="Dense gradients are divided by the sequence-parallel size",
    trigger="Ulysses with ZeRO-0, or with ZeRO-1 in bf16 with fp32 accumulation",
    symptom=Symptom(("factor",), needs=("SP", "ZeRO-0|ZeRO-1")),
    harm=Harm.FACTOR_ON_ALL,
    upstream=("https://github.com/deepspeedai/DeepSpeed/pull/5555",),
    package="deepspeed",
    affected=Releases("0.11.2", "0.14.2"),
    probe=_probe,
    examine=_examine,
    hooks=(Hook(_MODULE, _ALL_REDUCE, _allreduce_bucket),),
)
