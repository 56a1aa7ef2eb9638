"""Under ZeRO-1 and ZeRO-2, divide experts' gradients by the data-parallel size, as all others are.

An expert gets tokens from all the ranks of its expert-parallel group, yet is divided only by the
number of its own replicas.
"""

from typing import Any

from mcore_gradfix.frameworks.deepspeed import expert_group
from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    parameter_names,
    target,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

from ._engine import OLDEST, UPSTREAM, ZERO, ZERO_MODULE, Off

_AVERAGE = f"{ZERO}.average_tensor"


@trial_of(ZERO_MODULE, _AVERAGE)
def _not_needed(average: Any) -> str | None:
    """Tried on an empty bucket that is said to have experts, on four ranks."""
    import torch

    with Trial(_AVERAGE, {"get_world_size": lambda **_: 4}, get_accelerator=Inert()) as trial:
        bucket = torch.ones(1, dtype=torch.float32)
        optimizer = trial.instance(
            target(ZERO_MODULE, ZERO),
            **dict.fromkeys(("_gradient_stream_safety_enabled", "_record_gradient_stream"), Off()),
            **dict.fromkeys(
                ("reduce_scatter", "gradient_average", "ipg_bucket_has_moe_params"), True
            ),
            sequence_parallel_size=1,
            params_in_ipg_bucket=[],
            ipg_buckets={bucket.dtype: Blank(params=[], has_moe_params=True)},
        )
        dtype = [bucket.dtype] if "communication_data_type" in parameter_names(average) else []
        trial.copy(average)(optimizer, bucket, *dtype)
    if float(bucket) not in (1, 1 / 4):
        raise Unsupported(f"{_AVERAGE} divides experts in a way that we do not know")
    return None if float(bucket) == 1 else "this release divides experts as it does all gradients"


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
    not_needed=_not_needed,
    hooks=(Hook(ZERO_MODULE, _AVERAGE, _average),),
)
