"""Under ZeRO-1 with expert parallelism, turn `contiguous_gradients` on.

Only that path knows the experts' groups. The other averages different ranks' experts with each
other. It costs the buffer of `reduce_bucket_size` elements that the default has too.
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
    live_instances,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import NEWEST, OLDEST, ZERO, ZERO_MODULE
from ._trials import EXPERT_REPLICAS, RANKS, zero_pair


@trial_of(ZERO_MODULE, f"{ZERO}.reduce_ipg_grads")
def _examine(_: Any) -> Examination:
    with zero_pair(has_experts=True, contiguous_gradients=False) as pair:
        pair.reduce(1)
    if {*pair.reduced_over} == {EXPERT_REPLICAS}:
        return fixed("this release knows the experts' groups without contiguous buckets too")
    if RANKS in pair.reduced_over:
        return faulty("experts are reduced over all the data-parallel ranks")
    return unknown(f"{ZERO} reduces experts in a way that we do not know")


def _mixes_experts(optimizer: Any) -> bool:
    if optimizer.contiguous_gradients or optimizer.partition_gradients:  # ZeRO-2 refuses that
        return False
    return any(group.size() > 1 for group in (optimizer.ep_process_group or {}).values())


def _configure(context: Context, wrapped: Any, optimizer: Any) -> Any:
    """It comes before the optimizer makes its hooks and buffers."""
    if _mixes_experts(optimizer):
        optimizer.contiguous_gradients = True
        trained = (each for group in optimizer.optimizer.param_groups for each in group["params"])
        what = "of experts reduced in contiguous buckets"
        context.changed_in(optimizer, what, filter(expert_group, trained))
    return wrapped(optimizer)


def _catch_up(context: Context) -> None:
    if any(map(_mixes_experts, live_instances(target(ZERO_MODULE, ZERO)))):
        context.too_late("different experts' gradients are averaged", before="deepspeed.initialize")


PATCH = Patch(
    name="moe_contiguous",
    fault="Different experts' gradients are averaged with each other",
    trigger="ZeRO-1 with expert parallelism and contiguous_gradients off",
    symptom=Symptom(("direction",), needs=("ZeRO-1",), tensors=("*experts*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    examine=_examine,
    idempotent=True,
    hooks=(Hook(ZERO_MODULE, f"{ZERO}._configure_moe_settings", _configure, takes=("self",)),),
    catch_up=_catch_up,
)
