"""From a job's real settings to those of one run of the check."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from megatron.core.transformer import TransformerConfig

from ....compare.errors import CannotJudge
from ....harness.layout import Layout
from ....patching import overridden
from ...disclosure import WITHHELD
from ...errors import CheckError
from ...inputs.layout import MAX_RANKS, as_flags, real_layout
from ...results import Change, UnjudgedSetting
from ...shrink import megatron_layers as layers
from ...shrink import megatron_widths as widths
from ...shrink.layout import shrunk_layout
from ...shrink.megatron_layers import Settings
from ..megatron import BUCKET_SIZE, require_half_precision_for_cp, unjudged
from . import overrides
from .job import Assignment, Findings

_PLAIN_TEXT = re.compile(r"[\w.|*(),+-]*(/[A-Z*-]+)*")
_REQUIRED = ("hidden_size", "num_attention_heads", "micro_batch_size")
_REFUSED = {
    "skip_train": "takes no training step",
    "perform_rl_step": "trains on answers that it generates",
    "heterogeneous_layers_config_path": "has its layers' sizes in a file of its own",
    "heterogeneous_layers_config_encoded_json": "has its layers' sizes in JSON",
}


def shrunk_settings(real: Settings, task: Assignment, survey: Findings) -> dict[str, Any]:
    """Only those that the job has. It fills the survey in."""
    _refuse_what_cannot_run(real)
    if task.leg:
        task = dataclasses.replace(task, bf16=any(map(real.get, ("bf16", "fp16"))))
    survey.has_checkpoints = any(map(real.get, ("save", "load", "save_interval")))
    survey.keeps_state = not real.get("no_save_optim") and real.get("save_optim") is not False
    survey.real_layout = layout_of(real, task.ranks, survey)
    survey.layout = layout = _shrunk_layout(real, survey.real_layout)
    survey.real_length, survey.clips = real.get("seq_length") or 0, bool(real.get("clip_grad"))
    survey.sharding = _sharding(real)
    sizes = layers.shrink_layers(real, layout, True) | widths.shrink_widths(real, layout, task.bf16)
    changed = _batch(real, survey) | overrides.loss_weights(real) | _left_out(real, task, survey)
    changed |= _without_losses_by_micro_batch({**real, **changed}, survey)
    in_use = {name: size for name, size in sizes.items() if widths.is_in_use(name, real)}
    survey.shrunk, survey.changed = _changes(real, in_use), _changes(real, changed)

    new = {**overrides.HOUSEKEEPING, **sizes, **changed, **overrides.precision(real, task.bf16)}
    new |= overrides.turned_off(real, overrides.OF_NO_BEARING)
    new |= {name: 0.0 for name in ("decoupled_lr", "decoupled_min_lr") if real.get(name)}
    new |= overrides.for_updates(real, task.leg) if task.leg else {}
    new["dataloader_type"] = "external" if real.get("dataloader_type") == "external" else "single"
    if real.get("overlap_grad_reduce") and not real.get("ddp_num_buckets"):
        new |= dict.fromkeys(("ddp_bucket_size", "bucket_size"), BUCKET_SIZE)
    if task.is_on_one_rank:
        survey.merges_dp &= not task.leg
        new, layout = new | _for_the_reference({**real, **new}, real, survey), Layout()
    new |= as_flags(layout) | widths.padding_of_the_vocabulary(layout.tp)
    if not task.keeps_the_tokenizer:
        new |= overrides.turned_off(real, overrides.OF_THE_TOKENIZER)
        new |= {"tokenizer_type": "NullTokenizer", "vocab_size": widths.VOCABULARY}
    new["expert_tensor_parallel_size"] = layout.etp if real.get("num_experts") else layout.tp
    # Megatron insists on one or the other, and the job's own shell may not be this one.
    is_sharded = survey.sharding and not task.is_on_one_rank
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if is_sharded else "1"
    return {name: value for name, value in new.items() if name in real}


def allow_overlap_in_fp32() -> None:
    """Megatron's config takes the schedule that overlaps EP only in half precision."""
    validate = TransformerConfig.__post_init__

    def validate_as_half(config: Any) -> None:
        with overridden(config, "bf16", config.bf16 or config.overlap_moe_expert_parallel_comm):
            validate(config)

    TransformerConfig.__post_init__ = validate_as_half


def layout_of(real: Settings, ranks: int | None, survey: Findings) -> Layout:
    sizes = {**real, "virtual_pipeline_model_parallel_size": layers.virtual_stages(real)}
    if not real.get("num_experts"):
        sizes |= {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": 1}
    elif real.get("expert_tensor_parallel_size") is None:
        sizes["expert_tensor_parallel_size"] = real["tensor_model_parallel_size"]
    least = real_layout(sizes, None)
    if ranks and ranks % least.world_size == 0:
        return real_layout(sizes, ranks)
    if ranks and ranks > 1:
        survey.warnings.append(
            f"the command starts {ranks} ranks, and its layout needs a multiple of "
            f"{least.world_size}. It is checked as if it had more nodes"
        )
    return dataclasses.replace(least, dp=max(least.dp, 2))


def _refuse_what_cannot_run(real: Settings) -> None:
    for name in filter(real.get, _REFUSED):
        raise CannotJudge(f"with {name}, the job {_REFUSED[name]}, so check cannot run it")
    missing = [name for name in _REQUIRED if not real.get(name)]
    missing += ["num_layers"] * (not any(map(real.get, ("num_layers", *layers.PATTERNS))))
    if missing:
        raise CheckError(f"the job does not give {', '.join(missing)}")


def _shrunk_layout(real: Settings, layout: Layout) -> Layout:
    tiny = shrunk_layout(layout)
    if (real.get("num_distributed_optimizer_instances") or 1) > 1 and layout.dp * layout.cp > 2:
        tiny = dataclasses.replace(tiny, dp=tiny.dp * 2)  # each instance then has several ranks
    if tiny.world_size > MAX_RANKS:
        raise CheckError(f"{tiny} is over {MAX_RANKS} ranks. Check it with one axis set to 1")
    return tiny


def _sharding(real: Settings) -> str:
    names = {"use_megatron_fsdp": "Megatron-FSDP", "use_torch_fsdp2": "FSDP2"}
    return next((title for name, title in names.items() if real.get(name)), "")


def _batch(real: Settings, survey: Findings) -> dict[str, Any]:
    layout, size = survey.layout, min(real["micro_batch_size"], 2)
    at_once = real["micro_batch_size"] * survey.real_layout.dp
    grows = real.get("rampup_batch_size") or real.get("step_batch_size_schedule")
    accumulates = grows or (real.get("global_batch_size") or at_once) != at_once
    survey.accumulation = math.lcm(2 if accumulates else 1, layout.pp if layout.vpp > 1 else 1)
    new = {"micro_batch_size": size, "global_batch_size": size * survey.accumulation * layout.dp}
    for name in (
        "num_distributed_optimizer_instances",
        "expert_num_distributed_optimizer_instances",
    ):
        new[name] = real.get(name) and min(real[name], 2)
    return new


def _left_out(real: Settings, task: Assignment, survey: Findings) -> dict[str, Any]:
    off = overrides.BY_CHANCE, overrides.NUMBER_FORMATS, overrides.NEEDS_THE_REAL_SIZE
    new = overrides.turned_off(real, *off, overrides.NEEDS_HALF_PRECISION * (not task.bf16))
    if task.device == "cpu":
        new |= overrides.turned_off(real, overrides.NEEDS_A_DEVICE) | _instead_of_flex(real)
        if real.get("multi_latent_attention"):  # its fused kernel is Triton's
            new |= overrides.turned_off(real, "apply_rope_fusion")
    elif not task.bf16:
        require_half_precision_for_cp(survey.layout)
    backend = real.get("attention_backend")
    if getattr(backend, "name", "") in ("flash", "fused") and not (
        task.bf16 and task.device != "cpu"
    ):
        new["attention_backend"] = type(backend)["auto"]  # type: ignore[index]

    cannot = []
    for what, names in overrides.CANNOT_BE_JUDGED.items():
        new |= (found := overrides.turned_off(real, names))
        cannot += [what] * bool(found)
    if real.get("hierarchical_context_parallel_sizes"):
        new["cp_comm_type"] = ["p2p"] if isinstance(real["cp_comm_type"], list) else "p2p"
    if real.get("optimizer") not in ("adam", "sgd") and not task.leg:
        new |= {"optimizer": "adam", "use_layer_wise_distributed_optimizer": False}
    if "sinkhorn" in _balancing(real) and (survey.layout.sp or survey.layout.cp > 1):
        new["moe_router_load_balancing_type"] = "none"
        cannot.append("sinkhorn routing, which balances each rank's own tokens")
    if layers.has_mtp_apart(real) and survey.layout.pp < 3:
        cannot.append("MTP on a pipeline stage of its own")
    survey.unjudged += map(UnjudgedSetting, cannot)
    if task.bf16 and any(map(real.get, ("num_experts", "dsa_indexer_topk"))):
        survey.unjudged.append(unjudged.TOP_K_IN_BF16)
    return new


def _instead_of_flex(real: Settings) -> dict[str, Any]:
    is_flex = real.get("moe_token_dispatcher_type") == "flex"
    return {"moe_token_dispatcher_type": "alltoall"} if is_flex else {}


def _balancing(real: Settings) -> list[str]:
    kinds = real.get("moe_router_load_balancing_type") if real.get("num_experts") else None
    return [kinds] if isinstance(kinds, str) else kinds or []


def _without_losses_by_micro_batch(settings: Settings, survey: Findings) -> dict[str, Any]:
    """With `global_aux_loss`, one rank takes the DP ranks' micro-batches as one."""
    survey.merges_dp = "global_aux_loss" in (kinds := _balancing(settings))
    weights = settings.get("moe_aux_loss_coeff")
    if not (survey.merges_dp and survey.layout.dp > 1 and isinstance(weights, list)):
        return {}
    kept = [0.0 if kind == "aux_loss" else w for kind, w in zip(kinds, weights, strict=False)]
    return {"moe_aux_loss_coeff": kept}


def _for_the_reference(shrunk: Settings, real: Settings, survey: Findings) -> dict[str, Any]:
    new = overrides.turned_off(shrunk, overrides.NOT_IN_THE_REFERENCE)
    new |= layers.shrink_layers(real, survey.layout, False) | _instead_of_flex(shrunk)
    if survey.merges_dp:
        return new | {"micro_batch_size": shrunk["micro_batch_size"] * survey.layout.dp}
    return new | {"global_batch_size": shrunk["micro_batch_size"]}


def _changes(real: Settings, new: Mapping[str, Any]) -> list[Change]:
    def plain(value: Any) -> Any:
        """A path or an object is not for a report."""
        if isinstance(value, list | tuple):
            return [*map(plain, value)]
        value = value if isinstance(value, int | float | None) else str(value)
        is_plain = not isinstance(value, str) or _PLAIN_TEXT.fullmatch(value)
        return value if is_plain else WITHHELD

    changes = (Change(n, plain(real[n]), plain(value)) for n, value in new.items() if real.get(n))
    return [each for each in changes if each.real != each.tiny]
