"""What the trainers on megatron-core share."""

from ....harness.layout import Layout
from ...errors import CheckError

PACKAGES = ("megatron-core", "mcore-bridge", "transformer-engine", "peft")
OF_THE_OPTIMIZERS_MEMORY = ("use_precision_aware_optimizer", "optimizer_cpu_offload")
"""The runs that judge the optimizer keep these, but for the reference."""
GROWING_SCALE = {"initial_loss_scale": 64.0, "loss_scale_window": 1}
"""Of fp16's loss. No step is skipped for an overflow, and each has another."""
BUCKET_SIZE = 4096
"""So that a tiny model has several buckets to overlap."""


def in_a_few_words(lora: object, packed: object, bf16: object) -> str:
    tuning, batches = "LoRA" if lora else "full", "packed" if packed else "padded"
    return f"{tuning}, {batches}, {'bf16' if bf16 else 'fp32'}"


def require_half_precision_for_cp(layout: Layout) -> None:
    """For a run in fp32 on a device."""
    if layout.cp > 1:
        raise CheckError("a device's attention kernels take CP only in half precision: add --bf16")
