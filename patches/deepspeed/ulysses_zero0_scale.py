"""Divide dense gradients by the data-parallel size alone, as ZeRO-1 and sparse gradients do.

Ulysses ranks each hold a part of one sample's gradient, so they are to be summed. The engine's
own all-reduce averages over them as well.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    defined,
    mentions,
    parameter_names,
    target,
)
from mcore_gradfix.patching.trial import Inert, Trial, trial_of

_MODULE, _CLASS = "deepspeed.runtime.engine", "DeepSpeedEngine"
_CALLER, _ALL_REDUCE = f"{_CLASS}._reduce_non_expert_gradients", f"{_CLASS}.allreduce_bucket"


@trial_of(_MODULE, _CALLER)
def _not_needed(caller: Any) -> str | None:
    """Tried on six ranks, in Ulysses pairs."""
    import torch

    divisors = []

    def all_reduce(*_: Any, dp_world_size: Any = None, **__: Any) -> None:
        divisors.append(dp_world_size)

    with Trial(
        _CALLER,
        {"get_world_size": lambda *_, **__: 6},
        groups=Inert(),
        split_half_float_double_sparse=lambda grads: ([], [(torch.float32, grads)]),
    ) as trial:
        engine = trial.instance(
            target(_MODULE, _CLASS), sequence_parallel_size=2, allreduce_no_retain=all_reduce
        )
        trial.copy(caller)(engine, [torch.ones(1)], 1)
        (divisor,) = divisors
    if divisor not in (None, 3):
        raise Unsupported(f"{_CALLER} chooses a divisor that we do not know")
    return None if divisor is None else "this release divides by the data-parallel size alone"


def _probe() -> None:
    known = ["self", "bucket", "dp_group", "dp_world_size"]
    found, all_reduce = parameter_names(defined(_MODULE, _ALL_REDUCE)), target(_MODULE, _ALL_REDUCE)
    if found not in (known, known[:-1]) or not mentions(all_reduce, "get_world_size"):
        raise Unsupported(f"{_ALL_REDUCE} is not known to divide by a group size")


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
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, _ALL_REDUCE, _allreduce_bucket),),
)
