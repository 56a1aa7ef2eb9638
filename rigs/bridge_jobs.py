"""The catalogue's whole models, built through mcore-bridge."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mcore_gradfix.check.configs.architecture import tiny_architecture
from mcore_gradfix.check.options import Options
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job

from .architectures import full_size_config
from .tiny import tiny_config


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
