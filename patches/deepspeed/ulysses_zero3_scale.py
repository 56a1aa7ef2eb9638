"""Sum over Ulysses ranks in ZeRO-3's reduce-scatter, as every other ZeRO path does.

Opt-in: a loss that is built with a differentiable all-gather is SP times too large in backward,
and the two faults cancel.
"""

import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases, Unsupported, mentions

_MODULE, _CLASS = "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"
_METHOD = f"_{_CLASS}__avg_scatter_grads"


def _method() -> Any:
    return getattr(getattr(sys.modules[_MODULE], _CLASS, None), _METHOD, None)


def _knows_of_ulysses(method: Any) -> bool:
    return mentions(method, "sequence_parallel_size")


def _not_needed() -> str | None:
    return "this release sums over Ulysses ranks" if _knows_of_ulysses(_method()) else None


def _probe() -> None:
    if not mentions(_method(), "reduce_scatter_coalesced"):
        raise Unsupported(f"{_CLASS} is not known to average in its reduce-scatter")


def _avg_scatter(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    partitions = wrapped(optimizer, *args, **kwargs)
    sp = getattr(optimizer, "sequence_parallel_size", 1)
    if sp == 1 or _knows_of_ulysses(wrapped):
        return partitions
    if not context.is_on:
        context.note(
            f"ZeRO-3 divides this job's gradients by {sp}, the sequence-parallel size. Unless "
            f"your loss makes up for that, use apply(enable={context.name!r})",
            log=True,
        )
        return partitions
    what = f"summed over Ulysses ranks, not averaged (removed /{sp})"
    context.changed_in(optimizer, what, optimizer.module.parameters())
    context.announce()
    return [partition * sp for partition in partitions]


PATCH = Patch(
    name="ulysses_zero3_scale",
    fault="Gradients are divided by the sequence-parallel size",
    trigger="Ulysses with ZeRO-3 and reduce-scatter, unless the loss makes up for it",
    upstream=(),
    package="deepspeed",
    affected=Releases("0.14.2", "0.19.9"),
    probe=_probe,
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, f"{_CLASS}.{_METHOD}", _avg_scatter),),
    opt_in=True,
)
