"""mcore-bridge's own copy of the MTP loss, which masks by label."""

from typing import Any

from torch import Tensor

from mcore_gradfix.harness.batches import IGNORED
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job

from .bridge import build_model
from .mtp import mtp_job
from .tiny import tiny_config


def bridge_mtp_job(per_token: bool) -> Job:
    def build(layout: Layout) -> Any:
        config = tiny_config("qwen3")
        return build_model(config, layout, mtp_num_layers=2, calculate_per_token_loss=per_token)

    def forward(
        model: Any, tokens: Tensor, positions: Tensor, labels: Tensor, counted: Tensor
    ) -> Any:
        return model(tokens, positions, None, labels=labels.masked_fill(~counted, IGNORED))

    return mtp_job(build, forward)
