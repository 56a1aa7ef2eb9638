"""Jobs whose only gradient is the MTP loss's, under masks that CP ranks share unevenly."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from torch import Tensor, nn

from ..harness.batches import own_columns
from ..harness.layout import Layout
from ..harness.trainer import Job
from .gpt import gpt_config, te_layer

VOCABULARY, LENGTH = 128, 16


class OwnValue(nn.Module):
    """An attention kernel that ignores positions, whose faults have their own tests."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        return (value * (query * key).sum(-1, keepdim=True).sigmoid()).flatten(2)


def mask(number: int) -> Tensor:
    """At CP=2, rank 0 has positions 0-3 and 12-15."""
    counted = torch.zeros(2, LENGTH, dtype=torch.bool)
    if number == 0:
        counted[:, 4:10] = True  # rank 0 has no target of its own, but is rolled one
    elif number == 1:
        counted[:, 7:11] = True  # rank 0 has none at any depth
    else:
        counted[0, 2:], counted[1, 9:14] = True, True
    return counted


def mtp_job(build: Callable[[Layout], Any], forward: Callable[..., Tensor]) -> Job:
    def build_without_cp_attention(layout: Layout) -> Any:
        model = build(layout)
        for module in list(model.modules()):
            if hasattr(module, "core_attention"):
                module.core_attention = OwnValue()
        return model

    def token_losses(model: Any, number: int) -> Tensor:
        generator = torch.Generator().manual_seed(number)
        text = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=generator)
        whole = (text[:, :-1], torch.arange(LENGTH).expand(2, -1), text[:, 1:], mask(number))
        tokens, positions, labels, counted = (each[:, own_columns([LENGTH])] for each in whole)
        return 0 * forward(model, tokens, positions, labels, counted)[counted]

    return Job(build_without_cp_attention, token_losses, micro_batches=4)


def gpt_mtp_job(per_token: bool) -> Job:
    """On megatron-core's own model."""

    def build(layout: Layout) -> Any:
        config = gpt_config(layout, mtp_num_layers=2, calculate_per_token_loss=per_token)
        layer = te_layer(config)
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, use_transformer_engine=True)
        return GPTModel(config, layer, VOCABULARY, LENGTH, mtp_block_spec=mtp)

    def forward(
        model: Any, tokens: Tensor, positions: Tensor, labels: Tensor, counted: Tensor
    ) -> Any:
        return model(tokens, positions, None, labels=labels, loss_mask=counted.float())

    return mtp_job(build, forward)


def mtp_with_targets_job() -> Job:
    """Without the first two micro-batches, which leave a rank with no target."""
    job = gpt_mtp_job(per_token=False)
    return dataclasses.replace(job, token_losses=lambda model, n: job.token_losses(model, n + 2))
