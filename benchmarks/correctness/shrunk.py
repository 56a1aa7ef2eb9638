"""Jobs on architectures that `rigs.tiny` lacks, shrunk from full size as `check` does it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mcore_gradfix.check.configs.architecture import tiny_architecture
from mcore_gradfix.check.options import Options
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job
from rigs.architectures import full_size_config


@contextlib.contextmanager
def shrunk_job(model_type: str, layout: Layout, lora: bool = False) -> Iterator[Job]:
    """mcore-bridge reads the config from a folder whenever it builds the model."""
    with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
        file = full_size_config(model_type)
        tiny = tiny_architecture(model_type, file, layout, Options(), Path(folder))
        yield language_model_job(
            tiny.hf_config, lora, moe_aux_loss_coeff=0.0, moe_z_loss_coeff=None
        )
