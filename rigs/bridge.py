"""Whole models built through mcore-bridge: the catalogue's jobs, and pieces for a test's own."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mcore_bridge import get_mcore_model
from torch import Tensor, nn

from mcore_gradfix.check.configs.architecture import tiny_architecture
from mcore_gradfix.check.options import Options
from mcore_gradfix.harness.batches import IGNORED
from mcore_gradfix.harness.language_model import language_model_job, model_config, module_names
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job

from .architectures import full_size_config
from .mtp import mtp_job
from .tiny import tiny_config


def build_model(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    (model,) = get_mcore_model(model_config(hf_config, layout, **overrides))
    return model


def linear_layers(model: nn.Module) -> list[str]:
    return module_names(model, ["all-linear"])


def tiny_job(model_type: str, heads: int | None = None, tied: bool = False, **options: Any) -> Job:
    """`heads` makes room for a larger TP. `options` go to `language_model_job`."""
    config = tiny_config(model_type, **{"tie_word_embeddings": True} if tied else {})
    if heads:
        fields = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads")
        config.get_text_config().update(dict.fromkeys(fields, heads))
    return language_model_job(config, **options)


def shrunk_job(model_type: str, layout: Layout, lora: bool = False) -> Job:
    """Of an architecture that `rigs.tiny` lacks, shrunk from full size as `check` does it."""
    # mcore-bridge reads the config from this folder whenever it builds the model.
    folder = Path(tempfile.mkdtemp(prefix="mcore-gradfix-"))
    atexit.register(shutil.rmtree, folder)
    tiny = tiny_architecture(model_type, full_size_config(model_type), layout, Options(), folder)
    return language_model_job(tiny.hf_config, lora, moe_aux_loss_coeff=0.0, moe_z_loss_coeff=None)


def bridge_mtp_job(per_token: bool) -> Job:
    """mcore-bridge's own copy of the MTP loss, which masks by label."""

    def build(layout: Layout) -> Any:
        config = tiny_config("qwen3")
        return build_model(config, layout, mtp_num_layers=2, calculate_per_token_loss=per_token)

    def forward(
        model: Any, tokens: Tensor, positions: Tensor, labels: Tensor, counted: Tensor
    ) -> Any:
        return model(tokens, positions, None, labels=labels.masked_fill(~counted, IGNORED))

    return mtp_job(build, forward)
