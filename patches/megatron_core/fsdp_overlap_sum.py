"""Count a rank's own gradient once when Megatron-FSDP shards only the optimizer's state.

With `overlap_grad_reduce`, 0.16 adds the reduced gradient to the buffer that it was reduced from,
which still holds this rank's own. The patch reduces a copy of the bucket into an empty buffer.
"""

import contextlib
import dataclasses
import functools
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
    overridden,
    unknown,
)

from ._fsdp_trial import BUFFERS, REDUCER, after_a_reduction


def _examine() -> Examination:
    if (total := after_a_reduction(1.0, is_sharded=False)) == 1:
        return fixed("this release puts the reduced gradient in the place of the rank's own")
    if total == 2:
        return faulty("the reduced gradient is added to the rank's own")
    return unknown(f"{REDUCER} is not known to add to an unsharded buffer")


def _reduce(
    context: Context, wrapped: Any, pipeline: Any, bucket_group: Any, *args: Any, **kwargs: Any
) -> Any:
    if pipeline.buffer.ddp_config.data_parallel_sharding_strategy != "optim":
        return wrapped(pipeline, bucket_group, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        for buffer in map(pipeline.get_fsdp_buffer, bucket_group):
            if not buffer.is_data_distributed:
                moving = functools.partial(_moved_out, buffer.fetch_bucket)
                stack.enter_context(overridden(buffer, "fetch_bucket", moving))
                what = "given their reduced gradient alone (was plus the rank's own)"
                context.changed_in(buffer, what, buffer.params)
        return wrapped(pipeline, bucket_group, *args, **kwargs)


def _moved_out(fetch_bucket: Any) -> Any:
    bucket = fetch_bucket()
    copy = dataclasses.replace(bucket, data=bucket.data.clone())
    bucket.data.zero_()
    return copy


PATCH = Patch(
    name="fsdp_overlap_sum",
    fault="Each rank adds its own gradient to the reduced one",
    trigger="Megatron-FSDP with data_parallel_sharding_strategy optim and overlap_grad_reduce",
    symptom=Symptom(("factor", "direction"), needs=("FSDP",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.16.1"),
    examine=_examine,
    hooks=(Hook(BUFFERS, REDUCER, _reduce, takes=("bucket_group",)),),
)
