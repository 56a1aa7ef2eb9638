"""Under ZeRO-1 and ZeRO-2, divide experts' gradients by the data-parallel size, as all others are.

An expert gets tokens from all the ranks of its expert-parallel group, yet is divided only by the
number of its own replicas.
"""

from typing import Any

from mcore_gradfix.frameworks.deepspeed import expert_group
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
from mcore_gradfix.patching.trial import trial_of

from ._engine import OLDEST, UPSTREAM, ZERO, ZERO_MODULE
from ._trials import EXPERT_REPLICAS, RANKS, expert_after_two_passes, zero_pair

_AVERAGE = f"{ZERO}.average_tensor"


@trial_of(ZERO_MODULE, _AVERAGE)
def _examine(_: Any) -> Examination:
    """Tried on an expert whose replicas have 1 and 3."""
    with zero_pair(has_experts=True) as pair:
        divisor = (1 + 3) / pair.reduce(1)
    if divisor == RANKS:
        return fixed("this release divides experts as it does all gradients")
    # If no reduction divides by all the ranks, the MoE layer may have taken that over.
    if divisor == EXPERT_REPLICAS and expert_after_two_passes()[0] == EXPERT_REPLICAS / RANKS:
        return faulty("ZeRO divides an expert by the number of its replicas")
    return unknown(f"{_AVERAGE} divides experts in a way that we do not know")


def _average(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer.ipg_bucket_has_moe_params and optimizer.reduce_scatter:
        for _, parameter, _ in optimizer.params_in_ipg_bucket:
            if expert_group(parameter):
                _divide_by_ep(context, optimizer, parameter)
    return wrapped(optimizer, *args, **kwargs)


def _divide_by_ep(context: Context, optimizer: Any, parameter: Any) -> None:
    replicas = optimizer.expert_dp_process_group[parameter.group_name].size()
    if (ep := optimizer.dp_process_group.size() / replicas) != 1:
        trained = (each for group in optimizer.bit16_groups for each in group)
        experts = filter(expert_group, trained)
        context.changed_in(optimizer, "of experts divided by the data-parallel size", experts)
        optimizer.get_gradient_for_reduction(parameter).data.div_(ep)


PATCH = Patch(
    name="moe_zero_scale",
    fault="Experts get EP times their gradient",
    trigger="ZeRO-1 or ZeRO-2 with expert parallelism",
    symptom=Symptom(("factor",), needs=("ZeRO-1|ZeRO-2",), tensors=("*experts*",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(f"{UPSTREAM}/pull/6546",),
    package="deepspeed",
    affected=Releases(OLDEST, "0.15.3"),
    examine=_examine,
    hooks=(Hook(ZERO_MODULE, _AVERAGE, _average),),
)
