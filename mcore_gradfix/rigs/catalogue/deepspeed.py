"""Cases on DeepSpeed. A layout's CP is the size of Ulysses."""

from functools import partial
from typing import Any

from ...harness.layout import Layout
from ..accumulation import job_of
from ..backports import deepspeed as backports
from ..cases import Case, Gradients, Norm, Rig, Values
from ..suites import DEEPSPEED
from .common import DP2

NEWEST_DEEPSPEED = "deepspeed-0.20.4"
_ENGINE = "deepspeed.runtime.engine"
_ZERO = "deepspeed.runtime.zero.stage_1_and_2"
_BACKWARD = (_ENGINE, "DeepSpeedEngine.backward")
_CLIP = ("deepspeed.runtime.utils", "clip_grad_norm_")
_ALL, _EXPERTS = Gradients("*"), Gradients("*.experts.*")
_FIXED = {"fixed_on": NEWEST_DEEPSPEED, "state_with_the_fix": "not_needed"}

ulysses = partial(Rig, DEEPSPEED, "ulysses.run")


def _steps(patch: str, title: str, words: str, *row: Any, on: str = "", **more: Any) -> Case:
    """`words` name a job of `rigs.accumulation`, and `on` the release that has the fault."""
    rig = Rig(DEEPSPEED, "accumulation.run", words=words)
    more["faulty_on"] = f"deepspeed-{on}" if on else None
    return Case(patch, title, rig, job_of(words).layout, *row, **more)


_ULYSSES = (
    Case(
        "ulysses_zero0_scale", "ZeRO-0, SP=4†", ulysses(), Layout(cp=4),
        Gradients("*", factor=1 / 4),
        fixed_on=NEWEST_DEEPSPEED, state_with_the_fix="not_needed",
        reads=(("deepspeed.runtime.engine", "DeepSpeedEngine._reduce_non_expert_gradients"),),
    ),
    Case(
        "ulysses_zero3_group", "ZeRO-3, SP=2, DP=2†",
        ulysses(zero=3, zero_config={"reduce_scatter": False}), Layout(cp=2, dp=2),
        Gradients("*"), backport=backports.parameters_over_the_engines_group,
    ),
    Case(
        "ulysses_zero3_scale", "ZeRO-3, SP=4†", ulysses(zero=3), Layout(cp=4),
        Gradients("*", factor=1 / 4),
        fixed_on=NEWEST_DEEPSPEED, state_with_the_fix="not_needed",
    ),
    Case(
        "sparse_predivide", "ZeRO-0, DP=2, a factor of 4†",
        ulysses(sparse=True, config={"gradient_predivide_factor": 4.0}), DP2,
        Gradients("embedding.weight", factor=4),
        backport=backports.sparse_not_predivided, state_with_the_fix="not_needed",
    ),
)  # fmt: skip

_MICRO_BATCHES = (
    _steps(
        "zero2_running_sum", "ZeRO-2", "zero2 bf16", _ALL,
        on="0.17.6", **_FIXED,
    ),
    _steps(
        "zero2_running_sum", "ZeRO-2, several backward calls", "zero2 several", _ALL,
        on="0.18.5", variant="several",
        refused_with="'NoneType' object is not iterable",  # unpatched, up to 0.18.2
    ),
    _steps(
        "offload_running_sum", "ZeRO-2, offload", "zero2 offload bf16", _ALL,
        on="0.17.6", **_FIXED,
    ),
    _steps(
        "offload_running_sum", "ZeRO-2, offload, unused parameters", "zero2 offload sometimes",
        Gradients("*.early.*"), variant="unused",
    ),
    _steps(
        "zero3_running_sum", "ZeRO-3, unused parameters", "zero3 sometimes",
        Gradients("step2.late.*"), **_FIXED,
    ),
    _steps(
        "zero1_overlap_unused", "ZeRO-1, overlap, unused parameters", "zero1 overlap unused",
        Gradients("*.early.*"),
        backport=backports.leftovers_averaged_in_place, state_with_the_fix="not_needed",
    ),
    _steps(
        "zero_uneven_parameters", "ZeRO-1, each rank with another weight", "zero1 either",
        Gradients("*.either.*", "*.other.*"), backport=backports.ranks_agree_on_what_was_used,
    ),
    _steps(
        "zero1_fp32_sum", "ZeRO-1, fp16 with an fp32 sum, two backward calls",
        "zero1 fp16 fp32sum twice", _ALL,
        backport=backports.reduced_sum_copied_back, state_with_the_fix="not_needed",
    ),
    _steps(
        "bf16_last_micro_batch", "ZeRO-1, bf16 with an fp32 sum", "zero1 bf16 fp32sum",
        _ALL, on="0.18.5", reads=(_BACKWARD,), **_FIXED,
    ),
    _steps(
        "backward_prologue", "ZeRO-1, bf16 with an fp32 sum, the model called directly",
        "zero1 bf16 fp32sum bypass", _ALL, on="0.18.5",
        fixed_on=DEEPSPEED.base, state_with_the_fix="not_needed",
    ),
    _steps(
        "backward_prologue", "ZeRO-1, overlap, EP=2, the model called directly",
        "zero1 overlap moe bypass prescaled", Gradients("*.experts.*", "*.last.*"),
        on="0.18.5", variant="overlap",
    ),
    _steps(
        "zero0_bf16_zero_grad", "ZeRO-0, bf16", "bf16", Gradients("step2.*"),
        on="0.17.6", fixed_on=NEWEST_DEEPSPEED,
    ),
    _steps(
        "zero0_fused_step", "ZeRO-0, fp16, FusedAdam's wrapper", "fp16 fused", _ALL,
        on="0.17.6", **_FIXED,
    ),
)  # fmt: skip

_SCALES = (
    _steps(
        "gas_no_sync", "The pipeline engine, ZeRO-1", "zero1 pipeline", Gradients("*", factor=4),
        on="0.17.6", **_FIXED,
    ),
    _steps(
        "gas_output_hook", "ZeRO-2, loss and logits", "zero2 logits", Gradients("*", factor=1 / 4),
        on="0.18.5", **_FIXED,
    ),
    _steps(
        "gas_output_hook", "ZeRO-2, a loss that is divided already", "zero2 prescaled",
        Gradients("*", factor=1 / 4), on="0.18.3", variant="prescaled",
    ),
    _steps(
        "gas_output_hook", "The pipeline engine, ZeRO-1", "zero1 pipeline",
        Gradients("*.0.weight", factor=1 / 4), on="0.18.5", variant="pipeline",
    ),
    _steps(
        "gas_direct_backward", "ZeRO-2, loss and logits", "zero2 logits direct",
        Gradients("*", factor=1 / 4), on="0.18.5",
        backport=backports.direct_backward_divides_the_loss,
        state_with_the_fix="not_needed",
        refused_with="has no attribute 'scale'",
    ),
    _steps(
        "zero0_loss_scale", "ZeRO-0, fp16", "fp16", Gradients("*", factor=2**-8),
        on="0.18.5", fixed_on=DEEPSPEED.base, state_with_the_fix="not_needed",
    ),
    _steps(
        "zero0_loss_scale", "ZeRO-0, bf16", "bf16", Gradients("*", factor=2**-16),
        on="0.18.5", variant="bf16",
    ),
    _steps(
        "loss_scale_growth", "ZeRO-2, fp16, a window of one step", "zero2 fp16 growing",
        Gradients("*", factor=1 / 2), backport=backports.gradients_follow_the_scale,
    ),
)  # fmt: skip

_NORMS_AND_AXES = (
    _steps(
        "moe_fp32_norm", "ZeRO-0, EP=2", "moe", Norm(), reads=(_CLIP,), **_FIXED
    ),
    _steps(
        "moe_half_norm", "ZeRO-0, fp16, EP=2", "fp16 moe", Norm(),
        backport=backports.experts_in_the_half_norms, state_with_the_fix="not_needed",
    ),
    _steps(
        "moe_half_norm", "ZeRO-0, fp16, EP=2, FusedAdam's wrapper", "fp16 moe fused", Norm(),
        variant="fused",
    ),
    _steps(
        "pipeline_fp32_norm", "The pipeline engine, ZeRO-0", "pipeline", Norm(),
        reads=(_CLIP,), refused_with="Direct calls to tensor.backward",
        backport=backports.every_stage_in_the_norm, state_with_the_fix="not_needed",
    ),
    _steps(
        "bf16_uneven_norm", "ZeRO-1, bf16 with an fp32 sum", "zero1 bf16 fp32sum uneven", Norm(),
        backport=backports.bf16_norm_of_every_gradient,
    ),
    _steps(
        "autocast_clip_norm", "ZeRO-2, fp16 autocast", "zero2 autocast", _ALL,
        on="0.17.6", backport=backports.norm_without_the_scalers_scale,
    ),
    _steps(
        "moe_zero_scale", "ZeRO-2, EP=2", "zero2 moe", Gradients("*.experts.*", factor=2),
        **_FIXED,
    ),
    _steps(
        "moe_second_reduction", "ZeRO-0, EP=2, several backward calls", "moe several", _EXPERTS,
        backport=backports.experts_divided_in_autograd, state_with_the_fix="not_needed",
    ),
    _steps(
        "moe_contiguous", "ZeRO-1, EP=2", "zero1 moe scattered", _EXPERTS,
        backport=backports.scattered_experts_in_their_groups, state_with_the_fix="not_needed",
    ),
    _steps(
        "autotp_head_norms", "Qwen3, TP=2", "zero1 autotp", Gradients("*_norm.weight", "step2.*"),
        on="0.17.6", reads=((_ENGINE, "DeepSpeedEngine.allreduce_gradients"),),
        backport=backports.head_norms_summed_by_the_model,
        refused_with="has no attribute 'tp_model_init'",
    ),
)  # fmt: skip


def _updates(patch: str, title: str, words: str, *wrong: str, on: str, **more: Any) -> Case:
    """`words` name a job of `rigs.engine_updates`."""
    rig, layout = Rig(DEEPSPEED, "engine_updates.run", words=words), more.pop("layout", DP2)
    if "muon" in words:
        more.setdefault("refused_with", "No module named 'deepspeed.runtime.zero.muon'")
    values = Values("updates", *wrong)
    return Case(patch, title, rig, layout, values, faulty_on=f"deepspeed-{on}", **more)


def _fill_new_memory() -> None:
    import torch

    torch.use_deterministic_algorithms(True)


_NO_MUON_OR_A_STOP = "No module named 'deepspeed.runtime.zero.muon'|Upgrade to DeepSpeed|is not yet"
_UPDATES = (
    _updates(
        "muon_clip_order", "ZeRO-3, Muon, clipping", "muon zero3 clips", "*",
        on="0.20.4", backport=backports.muon_given_the_clipped_gradient,
        refused_with=_NO_MUON_OR_A_STOP,
    ),
    _updates(
        "muon_clip_order", "ZeRO-2, Muon, clipping", "muon zero2 clips", "*",
        on="0.20.4", variant="zero2",
    ),
    _updates(
        "muon_old_releases", "ZeRO-2, Muon", "muon zero2", "*.cut",
        on="0.18.5", reads=((_ZERO, "DeepSpeedZeroOptimizer.step"),), **_FIXED,
    ),
    _updates(
        "muon_autotp", "Qwen3, Muon, TP=2", "muon zero1 autotp", "*_proj.weight", "step[23].*",
        on="0.20.4", layout=Layout(tp=2), backport=backports.muon_on_gathered_shards,
        refused_with=f"{_NO_MUON_OR_A_STOP}|has no attribute 'tp_model_init'",
    ),
    _updates(
        "muon_loss_scale", "ZeRO-3, Muon, a growing loss scale", "muon zero3 fp16 growing",
        "step3.first", "step3.cut", "step3.last",
        on="0.20.4", backport=backports.muon_on_unscaled_gradients,
        state_with_the_fix="unsupported", refused_with=_NO_MUON_OR_A_STOP,
    ),
    _updates(
        "zero0_dummy_step", "ZeRO-0, AdamW, fp16", "fp16", "*",
        on="0.20.4", backport=backports.state_is_not_allocated_ahead,
    ),
    _updates(
        "zero3_fetch_padding", "ZeRO-3, fetching by an all-reduce", "zero3 fetch_by_sum",
        "*", on="0.18.5", prepare=_fill_new_memory, fixed_on=NEWEST_DEEPSPEED,
        refused_with="validation error for DeepSpeedZeroConfig",
    ),
)  # fmt: skip

CASES: tuple[Case, ...] = (*_ULYSSES, *_MICRO_BATCHES, *_SCALES, *_NORMS_AND_AXES, *_UPDATES)
