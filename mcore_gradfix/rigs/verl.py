"""A model of Megatron-Bridge's under verl's own packing and forward pass."""

import dataclasses
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from verl.models.mcore import model_forward

from ..harness.accelerator import on_device
from ..harness.batches import Batches
from ..harness.megatron_bridge import bridge_job
from ..harness.trainer import Job
from .megatron_bridge import hf_config

_SAMPLES = ((5, 10), (7, 3, 4))


def packed_job(model_type: str, **overrides: Any) -> Job:
    config = hf_config(model_type)

    def token_losses(model: Any, number: int) -> Tensor:
        generator = torch.Generator().manual_seed(number)
        samples = [torch.randint(2, 60, (n,), generator=generator) for n in _SAMPLES[number]]
        tokens = torch.nested.as_nested_tensor(on_device(samples), layout=torch.jagged)

        def losses(logits: Tensor, label: Tensor) -> dict[str, Tensor]:
            return {"loss": tensor_parallel.vocab_parallel_cross_entropy(logits, label)}

        output = model_forward.gptmodel_forward_model_engine(
            model, tokens, {}, losses, {"label": tokens}
        )
        each = output["loss"].unbind()  # a sample's last label is another's, or padding
        return torch.cat([sample[:-1] for sample in each])

    fields: dict[str, Any] = {"attention_dropout": 0.0, "moe_aux_loss_coeff": 0.1, **overrides}
    job = bridge_job(config, batches=Batches(config.vocab_size), own_trainer=False, **fields)
    return dataclasses.replace(job, token_losses=token_losses)
