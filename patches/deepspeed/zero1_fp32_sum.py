"""Under ZeRO-1 with an fp32 sum of half-precision gradients, keep what the reduction gives.

The sum is cast to the model's dtype to be reduced, and that copy is thrown away, so each rank
updates its partition with its own gradient. From 0.19.8 the result has a buffer, but the sum stays
too, and a second `backward` at the accumulation boundary reduces it again.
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
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import NEWEST, OLDEST, ZERO, ZERO_MODULE
from ._trials import zero_pair
from ._zero import sums_in_a_buffer


@trial_of(ZERO_MODULE, f"{ZERO}.independent_gradient_partition_epilogue")
def _examine(_: Any) -> Examination:
    """Tried on two backward passes, in which the ranks' mean gradients are 2 and 8."""
    import torch

    with zero_pair(torch.bfloat16, use_grad_accum_attribute=True) as pair:
        if (first := pair.reduce(1)) == 1:
            return faulty("the partition has this rank's own gradient")
        second = pair.reduce(4)
    if (first, second) == (2, 2 + 8):
        return fixed("this release keeps the reduced sum, and reduces it once")
    if first == 2 and second > 2 + 8:
        return faulty("a second backward pass reduces the first one's sum again")
    return unknown(f"{ZERO} reduces an fp32 sum in a way that we do not know")


def _add_to_bucket(
    context: Context, wrapped: Any, optimizer: Any, param: Any, i: int, *args: Any
) -> Any:
    if optimizer.use_grad_accum_attribute and not sums_in_a_buffer(optimizer, i):
        trained = (each for group in optimizer.bit16_groups for each in group)
        context.changed_in(optimizer, "updated with the reduced sum, not this rank's own", trained)
        param.grad_accum = param.grad_accum.to(optimizer.dtype)  # so the cast makes no copy
    return wrapped(optimizer, param, i, *args)


def _epilogue(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(optimizer, *args, **kwargs)
    if optimizer.use_grad_accum_attribute:
        trained = (each for group in optimizer.bit16_groups for each in group)
        if left := [each for each in trained if each.grad_accum is not None]:
            context.changed_in(optimizer, "cleared of a sum that has been reduced", left)
        for parameter in left:
            parameter.grad_accum = None
    return result


PATCH = Patch(
    name="zero1_fp32_sum",
    fault="Each rank updates its partition with its own gradient, not the mean",
    trigger="ZeRO-1 with grad_accum_dtype fp32, in fp16 or with optimizer offload. From 0.19.8, "
    "only with several backward calls before one step",
    symptom=Symptom(("direction",), needs=("ZeRO-1",)),
    harm=Harm.MICRO_BATCHES,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    examine=_examine,
    hooks=(
        Hook(
            ZERO_MODULE,
            f"{ZERO}.reduce_independent_p_g_buckets_and_remove_grads",
            _add_to_bucket,
            takes=("param", "i"),
        ),
        Hook(ZERO_MODULE, f"{ZERO}.independent_gradient_partition_epilogue", _epilogue),
    ),
)
