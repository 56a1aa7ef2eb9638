"""Three steps of DeepSpeed against plain torch, for a job that is named in a few words.

Reading this imports no framework.
"""

import functools
import itertools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import status
from ..cpu import RankError
from ..harness.deepspeed.job import TINY_QWEN3, EngineJob
from ..harness.layout import Layout
from .pairs import covering

if TYPE_CHECKING:
    from ..harness.deepspeed.reference import Reference
    from ..harness.runs import Patches, Run

_TRAITS = {"logits", "penalty", "bypass", "sometimes", "unused", "uneven", "either"}
_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"zero{stage}": ("zero_optimization", {"stage": stage}) for stage in range(4)},
    "offload": ("zero_optimization", {"offload_optimizer": {"device": "cpu"}}),
    "overlap": ("zero_optimization", {"overlap_comm": True}),
    "scattered": ("zero_optimization", {"contiguous_gradients": False}),
    "round_robin": ("zero_optimization", {"round_robin_gradients": True}),
    "fetch_by_sum": ("zero_optimization", {"stage3_use_all_reduce_for_fetch_params": True}),
    "hpz": ("zero_optimization", {"zero_hpz_partition_size": 2}),
    "mics": ("zero_optimization", {"mics_shard_size": 2}),
    "partitioned": (
        "zero_optimization",
        {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    ),
    "bf16": ("bf16", {"enabled": True}),
    "immediate": ("bf16", {"immediate_grad_update": True}),
    "fp16": ("fp16", {"enabled": True, "initial_scale_power": 8}),
    "growing": ("fp16", {"loss_scale_window": 1, "initial_scale_power": 4}),
    "autocast": ("torch_autocast", {"enabled": True, "dtype": "float16"}),
    "fp32sum": ("data_types", {"grad_accum_dtype": "fp32"}),
}
_BUCKET = 100  # of two weights of the linear model
_references: dict[object, "Reference"] = {}


def job_of(words: str, layout: Layout | None = None) -> EngineJob:
    """Such as "zero2 offload bf16 unused trainer". A word that means nothing else is a driver.

    Without a `layout` it has two ranks: replicas, unless "autotp" or "pipeline" says otherwise.
    """
    given = words.split()
    config: dict[str, Any] = {"zero_optimization": {"reduce_bucket_size": _BUCKET}}
    for section, fields in (_SETTINGS[word] for word in given if word in _SETTINGS):
        config[section] = config.get(section, {}) | fields
    axes = {"moe": Layout(dp=2, ep=2), "autotp": Layout(tp=2), "pipeline": Layout(pp=2)}
    axes |= dict.fromkeys(("hpz", "mics"), Layout(dp=4))  # two groups of two
    layout = layout or next((axes[word] for word in given if word in axes), Layout(dp=2))
    if layout.tp > 1:
        config["tensor_parallel"] = {"autotp_size": layout.tp}
    (driver,) = {*given} - {*_SETTINGS, *_TRAITS, "moe", "autotp", "qwen3", "fused"} or {"loop"}
    return EngineJob(
        config=config,
        driver=driver,
        layout=layout,
        traits=frozenset(_TRAITS.intersection(given)),
        architecture=TINY_QWEN3 if layout.tp > 1 or "qwen3" in given else None,
        fused="fused" in given,
    )


def run(layout: Layout | None, patches: "Patches", words: str, **more: Any) -> "Run":
    from ..harness.deepspeed.steps import on_deepspeed

    job = job_of(words, layout)
    return on_deepspeed(job, reference_of(words, layout), patches, idle=10, **more)


def run_together(jobs: Iterable[str], patches: "Patches") -> dict[str, "Run | str"]:
    """Jobs with one layout share their ranks, which takes a fraction of the time.

    In place of a run is the error with which DeepSpeed turned the job down. A run's statuses are
    those after all the jobs of its layout.
    """
    from ..harness.deepspeed.steps import Trained, as_run, train
    from ..harness.runs import run_patched

    def attempt(words: str) -> Trained | str:
        try:
            return train(job_of(words), reference_of(words))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        finally:
            _forget_accelerates_config()

    by_layout: dict[tuple[Layout, bool], list[str]] = {}
    found: dict[str, Run | str] = {}
    for words in jobs:
        reference_of(words)
        if (layout := job_of(words).layout).pp == 1:
            # Some releases keep autocast on for the rest of the process.
            by_layout.setdefault((layout, "autocast" in words), []).append(words)
            continue
        try:  # one stage may raise alone, and leave the other waiting
            found[words] = run(layout, patches, words)
        except RankError as error:
            found[words] = str(error.raised or error.summary)
    for (layout, _), alike in by_layout.items():
        work = functools.partial(lambda each: ([*map(attempt, each)], status()), alike)
        done = run_patched(work, layout.world_size, patches, timeout=600, idle=10)
        ranks, statuses = zip(*done, strict=True)
        for words, results in zip(alike, zip(*ranks, strict=True), strict=True):
            errors = [each for each in results if isinstance(each, str)]
            job, reference = job_of(words), reference_of(words)
            found[words] = errors[0] if errors else as_run(job, reference, results, statuses)
    return found


def _forget_accelerates_config() -> None:
    """It and transformers keep one DeepSpeed config for the whole process."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    if integration := sys.modules.get("transformers.integrations.deepspeed"):
        integration.unset_hf_deepspeed_config()


def reference_of(words: str, layout: Layout | None = None) -> "Reference":
    """Jobs that differ only in how DeepSpeed runs them have the same."""
    job = job_of(words, layout)
    of_the_model = (
        job.dtype,
        job.layout,
        job.traits - {"logits", "bypass"},
        bool(job.architecture),
    )
    if of_the_model not in _references:
        from ..harness.deepspeed.reference import plain_torch

        _references[of_the_model] = plain_torch(job)
    return _references[of_the_model]


def pairwise() -> list[str]:
    """Few jobs, in which every two settings that can go together do."""
    axes = (
        ("zero0", "zero1", "zero2", "zero3"),
        ("loop", "prescaled", "boundaries", "several", "twice", "no_sync", "direct"),
        ("", "bf16", "fp16", "bf16 fp32sum", "fp16 fp32sum"),
        ("", "logits", "penalty", "bypass"),
        *(("", word) for word in ("offload", "overlap", "moe", "unused")),
    )
    jobs = [job for job in itertools.product(*axes) if can_go_together({*" ".join(job).split()})]
    return [" ".join(filter(None, job)) for job in covering(jobs)]


def can_go_together(words: set[str]) -> bool:
    never = (
        *({"zero0", word} for word in ("offload", "overlap", "direct", "fp32sum")),
        *({"zero3", word} for word in ("moe", "bypass", "no_sync")),
        {"zero2", "no_sync"},
        {"direct", "bypass"},
    )
    return not any(each <= words for each in never)
