"""Whole models built through mcore-bridge: the catalogue's jobs, and pieces for a test's own."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mcore_bridge import get_mcore_model
from torch import Tensor, nn

from .. import revert
from ..check.trainers.own_step.backends.mcore_bridge import architecture
from ..check.trainers.own_step.options import ModelOptions
from ..compare.step import Step
from ..harness.accelerator import on_device
from ..harness.batches import IGNORED, Batches
from ..harness.jobs import run_on_layout, run_on_one_rank, unpatched_reference
from ..harness.language_model import language_model_job, model_config, module_names
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from ..harness.trainer import Job
from .architectures import full_size_config
from .mtp import mtp_job
from .rewriting import replace
from .tiny import tiny_config


def build_model(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    (model,) = get_mcore_model(model_config(hf_config, layout, **overrides))
    return on_device(model)


def linear_layers(model: nn.Module) -> list[str]:
    return module_names(model, ["all-linear"])


def tiny_job(model_type: str, heads: int | None = None, tied: bool = False, **options: Any) -> Job:
    """`heads` makes room for a larger TP. `options` go to `language_model_job`."""
    config = tiny_config(model_type, **{"tie_word_embeddings": True} if tied else {})
    if heads:
        fields = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads")
        config.get_text_config().update(dict.fromkeys(fields, heads))
    return language_model_job(config, **options)


def shrunk_config(model_type: str, layout: Layout, **fields: Any) -> Any:
    """Of an architecture that `rigs.tiny` lacks, shrunk from full size as `check` does it."""
    # mcore-bridge reads the config from this folder whenever it builds the model.
    folder = Path(tempfile.mkdtemp(prefix="mcore-gradfix-"))
    atexit.register(shutil.rmtree, folder)
    file = full_size_config(model_type) | fields
    return architecture(model_type, file, layout, ModelOptions(), folder).hf_config


def shrunk_job(
    model_type: str, layout: Layout, lora: Any = False, packed: bool = False, **overrides: Any
) -> Job:
    config = shrunk_config(model_type, layout)
    batches = Batches(config.get_text_config().vocab_size, packed, layout) if packed else None
    no_losses: dict[str, Any] = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    return language_model_job(config, lora, batches=batches, **no_losses | overrides)


def with_setting(
    layout: Layout, patches: Patches, model_type: str, packed: bool = False, **setting: Any
) -> Run:
    """One that should change no result, against one unpatched rank without it."""
    reference = unpatched_reference(_job_once(model_type, layout, packed))
    return run_on_layout(
        _job_once(model_type, layout, packed, **setting), layout, patches, reference
    )


@functools.cache
def _job_once(model_type: str, layout: Layout, packed: bool, **setting: Any) -> Job:
    return shrunk_job(model_type, layout, packed=packed, **setting)


def absorbed_lora(layout: Layout, patches: Patches) -> Run:
    """In the reference, the layer's `weight` is that of the adapter merged into its base."""
    job = _job_once("deepseek_v32", layout, True, lora=("linear_kv_up_proj",))
    return run_on_layout(job, layout, patches, _merged_reference(job))


@functools.cache
def _merged_reference(job: Job) -> Step:
    def merged(layer: Any) -> Any:
        product = layer.lora_B["default"].weight @ layer.lora_A["default"].weight
        return layer.base_layer.weight + layer.scaling["default"] * product

    def merge() -> None:
        revert()
        replace("mcore_bridge.tuners.lora", "LoraParallelLinear.weight", property(merged))

    return run_on_one_rank(job, merge)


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
