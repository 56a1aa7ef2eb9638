"""Undo the division of experts' gradients before another backward pass adds to them in one step.

Without ZeRO's partitions, each `backward` at the accumulation boundary reduces the whole sum. A
mean of equal values is harmless. Experts are summed over fewer ranks than they are divided by, so
their earlier micro-batches are divided by EP again each time.
"""

from typing import Any
from weakref import WeakKeyDictionary

from mcore_gradfix.frameworks.deepspeed import expert_group
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import BACKWARD, ENGINE, ENGINE_MODULE, NEWEST, OLDEST, UPDATE
from ._trials import EXPERT_REPLICAS, RANKS, expert_after_two_passes

_reduced: WeakKeyDictionary[Any, dict[str, list[Any]]] = WeakKeyDictionary()
"""Each engine's gradients by expert group, between a reduction and the next backward or update."""


@trial_of(ENGINE_MODULE, BACKWARD)
def _examine(_: Any) -> Examination:
    first, second = expert_after_two_passes()
    if first and second == 2 * first:
        return fixed("this release counts an expert's earlier micro-batches in full")
    share = EXPERT_REPLICAS / RANKS
    if (first, second) == (share, (share + 1) * share):
        return faulty("a second backward pass divides an expert's first gradient again")
    return unknown(f"{BACKWARD} reduces experts in a way that we do not know")


def _reduce(_: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.gradient_average and not engine.pipeline_parallelism:
        _reduced[engine] = arguments(wrapped, engine, *args, **kwargs)["expert_grads"]
    return wrapped(engine, *args, **kwargs)


def _backward(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    for name, grads in _reduced.pop(engine, {}).items():
        replicas = engine.expert_data_parallel_group[name].size()
        if (factor := engine.data_parallel_group.size() / replicas) != 1:
            experts = filter(expert_group, engine.module.parameters())
            context.changed_in(engine, "of experts divided once in a step", experts)
            for grad in grads:
                grad.mul_(factor)
    return wrapped(engine, *args, **kwargs)


def _update(_: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    _reduced.pop(engine, None)
    return wrapped(engine, *args, **kwargs)


PATCH = Patch(
    name="moe_second_reduction",
    fault="Experts' earlier micro-batches are divided by EP again at each backward call",
    trigger="Expert parallelism with several backward calls at the accumulation boundary, under "
    "ZeRO-0, or ZeRO-1 in bf16 with an fp32 sum",
    symptom=Symptom(("direction",), needs=("ZeRO-0|ZeRO-1",), tensors=("*experts*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    examine=_examine,
    hooks=(
        Hook(ENGINE_MODULE, f"{ENGINE}._reduce_expert_gradients", _reduce, takes=("expert_grads",)),
        Hook(ENGINE_MODULE, BACKWARD, _backward),
        Hook(ENGINE_MODULE, UPDATE, _update),
    ),
)
