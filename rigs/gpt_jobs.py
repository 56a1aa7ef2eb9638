"""The catalogue's jobs on megatron-core's GPT that take more than fields of its config."""

import dataclasses
from typing import Any

from mcore_gradfix.harness.trainer import Job

from . import gpt
from .mtp import gpt_mtp_job


def moe_job(**fields: Any) -> Job:
    return gpt.gpt_job(moe_grouped_gemm=True, **gpt.MOE, **fields)


def sinks_alone_job() -> Job:
    return gpt.gpt_job(then=gpt.training("softmax_offset"), softmax_type="learnable")


def peft_lora_job() -> Job:
    return gpt.gpt_job(gpt.native_mlp, gpt.with_peft_lora)


def mtp_with_targets_job() -> Job:
    """Without the first two micro-batches, which leave a rank with no target."""
    job = gpt_mtp_job(per_token=False)
    return dataclasses.replace(job, token_losses=lambda model, n: job.token_losses(model, n + 2))
