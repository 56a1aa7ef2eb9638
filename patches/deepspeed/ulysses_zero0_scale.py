"""Divide dense gradients by the data-parallel size alone, as ZeRO-1 and sparse gradients do.

Ulysses ranks each hold a part of one sample's gradient, so they are to be summed. The engine's
own all-reduce averages over them as well.
"""

import sys
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Hook,
    Patch,
    Releases,
    Unsupported,
    mentions,
    parameter_names,
)

_MODULE = "deepspeed.runtime.engine"


def _engine_class() -> Any:
    return sys.modules[_MODULE].DeepSpeedEngine


def _not_needed() -> str | None:
    if mentions(getattr(_engine_class(), "_reduce_non_expert_gradients", None), "dp_world_size"):
        return "this release chooses the divisor itself"
    return None


def _probe() -> None:
    all_reduce = getattr(_engine_class(), "allreduce_bucket", None)
    known = ["self", "bucket", "dp_group", "dp_world_size"]
    found = parameter_names(all_reduce) if all_reduce else []
    if found not in (known, known[:-1]) or not mentions(all_reduce, "get_world_size"):
        raise Unsupported("DeepSpeedEngine.allreduce_bucket is not known to divide by a group size")


def _allreduce_bucket(
    context: Context,
    wrapped: Any,
    engine: Any,
    bucket: Any,
    dp_group: Any,
    dp_world_size: Any = None,
) -> Any:
    # A divisor is passed for experts, and by releases that have the fix.
    if dp_world_size is not None:
        return wrapped(engine, bucket, dp_group, dp_world_size)
    if not _averages_over_the_sequence(engine, dp_group):
        return wrapped(engine, bucket, dp_group)

    sp = engine.sequence_parallel_size
    dense = (p for p in engine.module.parameters() if getattr(p, "allreduce", True))
    context.changed_in(engine, f"summed over Ulysses ranks, not averaged (removed /{sp})", dense)
    context.announce()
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
    upstream=("https://github.com/deepspeedai/DeepSpeed/pull/5555",),
    package="deepspeed",
    affected=Releases("0.11.2", "0.14.2"),
    probe=_probe,
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, "DeepSpeedEngine.allreduce_bucket", _allreduce_bucket),),
)
