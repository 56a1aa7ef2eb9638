"""Sum over Ulysses ranks in ZeRO-3's reduce-scatter, as every other ZeRO path does.

Through 0.19.9, the default reduce-scatter divides gradients by the number of those ranks, SP.
Whether that is wrong depends on the loss, so the patch is opt-in, and looks at the job.

- If torch's differentiable all-gather or all-reduce joins the parts of the loss, as in
  transformers' `Trainer`, that cancels the fault. The patch sees this, and leaves the job alone.
  From 0.20 on, divide such a loss by SP yourself.
- Any other job stops until you have chosen. If the ranks' losses add up to the sequence's, pass
  `enable="ulysses_zero3_scale"`. If their mean is the sequence's, pass `skip=` that name.
"""

import weakref
from typing import Any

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
    parameter_names,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from ._engine import BACKWARD, ENGINE_MODULE

_MODULE, _CLASS = "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"
_METHOD = f"{_CLASS}._{_CLASS}__avg_scatter_grads"
_JOINS = [f"torch.distributed.nn.functional.{name}" for name in ("_AllGather", "_AllReduce")]

_with_a_joined_loss: weakref.WeakSet[Any] = weakref.WeakSet()


@trial_of(_MODULE, _METHOD)
def _examine(method: Any) -> Examination:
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
    if factor == 2:
        return fixed("this release sums over Ulysses ranks")
    if factor == 1:
        return faulty("the reduce-scatter averages over Ulysses ranks")
    return unknown(f"{_CLASS} scales its reduce-scatter in a way that we do not know")


def _backward(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer, sp = engine.optimizer, engine.sequence_parallel_size
    is_hit = sp > 1 and not context.is_on and engine.zero_optimization_stage() == 3
    is_open = is_hit and optimizer not in _with_a_joined_loss
    if is_open and _is_joined(arguments(wrapped, engine, *args, **kwargs)["loss"], sp):
        _with_a_joined_loss.add(optimizer)
    return wrapped(engine, *args, **kwargs)


def _is_joined(loss: Any, ranks: int) -> bool:
    """Whether its whole gradient passes a collective that sums it over that many ranks."""
    import torch.distributed as dist

    pending = [loss.grad_fn]
    seen: set[Any] = set()
    for node in pending:
        function = getattr(node, "_forward_cls", None)
        if f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}" in _JOINS:
            is_sum = getattr(node, "op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
            if not is_sum or dist.get_world_size(node.group) != ranks:
                return False
        elif node is None or hasattr(node, "variable"):  # a weight
            return False
        else:
            found = {before for before, _ in node.next_functions} - seen - {None}
            seen |= found
            pending += found
    return True


def _avg_scatter(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    partitions = wrapped(optimizer, *args, **kwargs)
    sp = getattr(optimizer, "sequence_parallel_size", 1)
    if sp == 1:
        return partitions
    if not context.is_on:
        if optimizer in _with_a_joined_loss:
            context.note(f"left gradients divided by {sp}, which the gathered loss makes up for")
        else:
            context.stop(
                f"ZeRO-3 divides this job's gradients by {sp}, the sequence-parallel size. That is "
                "right only if the mean of the ranks' losses is the sequence's. If their sum is, "
                f"use apply(enable={context.name!r}) or MCORE_GRADFIX_ENABLE={context.name}"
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
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.14.2", "0.19.9"),
    examine=_examine,
    hooks=(
        Hook(_MODULE, _METHOD, _avg_scatter),
        Hook(ENGINE_MODULE, BACKWARD, _backward, takes=("loss",)),
    ),
    opt_in=True,
)
