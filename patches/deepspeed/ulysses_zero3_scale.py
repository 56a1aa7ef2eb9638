"""Sum over Ulysses ranks in ZeRO-3's reduce-scatter, as every other ZeRO path does.

Through 0.19.9, the default reduce-scatter divides gradients by the number of those ranks, SP. The
patch is opt-in, because a common way to build the loss cancels this fault.

- If each rank calls `backward` on its own part of the loss, pass `enable="ulysses_zero3_scale"`.
- If a differentiable all-gather or all-reduce joins the parts, your gradients are already
  multiplied by SP, so leave the patch off. From 0.20 on, divide such a loss by SP yourself.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    parameter_names,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_MODULE, _CLASS = "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"
_METHOD = f"{_CLASS}._{_CLASS}__avg_scatter_grads"


@trial_of(_MODULE, _METHOD)
def _not_needed(method: Any) -> str | None:
    """Tried on a pair of ranks, whose mean gradient is 1."""
    import torch

    with Trial(
        f"{_CLASS}'s reduce-scatter",
        {"get_world_size": lambda *_, **__: 2},
        get_accelerator=lambda: Blank(device_count=lambda: 2),
        reduce_scatter_coalesced=lambda grads, _: grads,
    ) as trial:
        dtypes = ("dtype", "communication_data_type", "gradient_accumulation_dtype")
        optimizer = trial.instance(
            target(_MODULE, _CLASS),
            sequence_parallel_size=2,
            gradient_predivide_factor=1.0,
            _autoep_expert_parallel_group=lambda _: None,
            _grad_accumulation_dtype=lambda _: torch.float32,
            **dict.fromkeys(dtypes, torch.float32),
        )
        dtype = [torch.float32] if "communication_data_type" in parameter_names(method) else []
        (partition,) = trial.copy(method)(optimizer, [Blank(grad=torch.ones(1))], *dtype)
        factor = float(partition)
    if factor not in (1, 2):
        raise Unsupported(f"{_CLASS} scales its reduce-scatter in a way that we do not know")
    return "this release sums over Ulysses ranks" if factor == 2 else None


def _avg_scatter(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    partitions = wrapped(optimizer, *args, **kwargs)
    sp = getattr(optimizer, "sequence_parallel_size", 1)
    if sp == 1:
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
    return [partition * sp for partition in partitions]


PATCH = Patch(
    name="ulysses_zero3_scale",
    fault="Gradients are divided by the sequence-parallel size",
    trigger="Ulysses with ZeRO-3 and reduce-scatter, unless the loss makes up for it",
    symptom=Symptom(("factor",), needs=("SP", "ZeRO-3")),
    upstream=(),
    package="deepspeed",
    affected=Releases("0.14.2", "0.19.9"),
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, _METHOD, _avg_scatter),),
    opt_in=True,
)
