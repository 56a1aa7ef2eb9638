"""Three steps of DeepSpeed against plain torch, for a job that is named in a few words.

Reading this imports no framework.
"""

import functools
from typing import TYPE_CHECKING, Any

from mcore_gradfix.check.deepspeed.job import Job
from mcore_gradfix.harness.layout import Layout

if TYPE_CHECKING:
    from mcore_gradfix.check.deepspeed.steps import Reference
    from mcore_gradfix.harness.runs import Patches, Run

_TRAITS = {"logits", "penalty", "bypass", "unused", "uneven"}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}
_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"zero{stage}": ("zero_optimization", {"stage": stage}) for stage in range(4)},
    "offload": ("zero_optimization", {"offload_optimizer": {"device": "cpu"}}),
    "overlap": ("zero_optimization", {"overlap_comm": True}),
    "scattered": ("zero_optimization", {"contiguous_gradients": False}),
    "bf16": ("bf16", {"enabled": True}),
    "immediate": ("bf16", {"immediate_grad_update": True}),
    "fp16": ("fp16", {"enabled": True, "initial_scale_power": 8}),
    "growing": ("fp16", {"loss_scale_window": 1, "initial_scale_power": 4}),
    "fp32sum": ("data_types", {"grad_accum_dtype": "fp32"}),
}
_BUCKET = 100  # of two weights of the linear model


def job_of(words: str, layout: Layout | None = None) -> Job:
    """Such as "zero2 offload bf16 unused trainer". A word that means nothing else is a driver.

    Without a `layout` there are two replicas, and "moe", "autotp" or "pipeline" add their axis.
    """
    given = words.split()
    config: dict[str, Any] = {"zero_optimization": {"reduce_bucket_size": _BUCKET}}
    for section, fields in (_SETTINGS[word] for word in given if word in _SETTINGS):
        config[section] = config.get(section, {}) | fields
    axes = {"moe": Layout(dp=2, ep=2), "autotp": Layout(tp=2), "pipeline": Layout(dp=2, pp=2)}
    layout = layout or next((axes[word] for word in given if word in axes), Layout(dp=2))
    if layout.tp > 1:
        config["tensor_parallel"] = {"autotp_size": layout.tp}
    (driver,) = {*given} - {*_SETTINGS, *_TRAITS, "moe", "autotp", "qwen3", "fused"} or {"loop"}
    return Job(
        config=config,
        driver=driver,
        layout=layout,
        traits=frozenset(_TRAITS.intersection(given)),
        architecture=_QWEN3 if layout.tp > 1 or "qwen3" in given else None,
        fused="fused" in given,
    )


def run(layout: Layout | None, patches: "Patches", words: str, **more: Any) -> "Run":
    from mcore_gradfix.check.deepspeed.steps import on_deepspeed

    job = job_of(words, layout)
    return on_deepspeed(job, reference_of(words, layout), patches, idle=10, **more)


@functools.cache
def reference_of(words: str, layout: Layout | None = None) -> "Reference":
    from mcore_gradfix.check.deepspeed.steps import plain_torch

    return plain_torch(job_of(words, layout))
