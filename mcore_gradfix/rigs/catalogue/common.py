"""Layouts and names that the rows of several frameworks use."""

from ...harness.layout import Layout

TP_SIZES = (2, 4, 8)
SP2, CP2, DP2 = Layout(2, sp=True), Layout(cp=2), Layout(dp=2)
CORE_0_19, NEWEST_CORE = "bridge-1.6.5-mcore-0.19.2", "mcore-0.21.0"

REDUCTION = (
    "megatron.core.distributed.finalize_model_grads",
    "_allreduce_non_tensor_model_parallel_grads",
)
