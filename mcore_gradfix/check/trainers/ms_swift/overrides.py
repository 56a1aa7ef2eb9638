"""The flags that a check changes: for size, for determinism, and for what cannot run here."""

import math
from collections.abc import Mapping
from typing import Any

from ....cpu.ranks import BACKENDS
from ....harness.layout import Layout
from ...errors import CheckError
from ...inputs.layout import EDGE_STAGES, OTHER_SPLITS
from ...options import ScriptOptions, declared
from ...updates.trajectory import SCHEDULE, visible
from ..megatron import OF_THE_OPTIMIZERS_MEMORY, require_half_precision_for_cp
from ..own_step.options import ModelOptions
from .arguments import Flags

MAX_LABELS = 9
_MAX_LENGTH = 2048
_MAX_SYSTEM_PROMPT = 24
_FEW = 8
_OURS = "mcore_gradfix_plugin.py"

HOUSEKEEPING: Flags = {
    # Nothing leaves this machine, and nothing is kept.
    "report_to": [],
    "callbacks": [],
    "hub_token": None,
    "check_model": False,
    "add_version": False,
    "tensorboard_dir": None,
    "log_completions": False,
    "async_save": False,
    "save_strategy": "steps",
    "load_args": False,
    "load_data_args": False,
    "finetune": True,
    # A step or two, on the same samples in the same order, with no evaluation.
    "num_train_epochs": None,
    "logging_steps": 1,
    "eval_iters": 0,
    "split_dataset_ratio": 0.0,
    "val_dataset": [],
    "cached_dataset": [],
    "cached_val_dataset": [],
    "interleave_prob": None,
    "columns": None,
    "dataset_shuffle": False,
    "train_dataloader_shuffle": False,
    "load_from_cache_file": False,
    "strict": True,
    "packing_length": None,
    "generation_batch_size": None,
    # The weights stay as they are, so that a second step is as exact as the first.
    "lr": 0.0,
    "min_lr": 0.0,
    "lr_warmup_init": 0.0,
    "lr_warmup_iters": 0,
    "lr_warmup_fraction": None,
    "lr_decay_iters": None,
    "lr_decay_style": "constant",
    "muon_lr": None,
    "muon_min_lr": None,
    # No weights are read.
    "mcore_model": None,
    "mcore_adapter": None,
    "mcore_ref_model": None,
    "mcore_ref_adapter": None,
    "ref_model": None,
    "adapters": [],
    "model_revision": None,
    "teacher_model_revision": None,
    # One process a rank.
    "dataloader_num_workers": 0,
    "dataloader_pin_memory": False,
    "dataloader_multiprocessing_context": None,
    "dataset_num_proc": 1,
    "packing_num_proc": 1,
    "device_map": None,
    "fp16": False,
    "vllm_mode": "colocate",
    "sleep_level": 0,
    "offload_teacher_model": False,
}
"""They are the same in every check, so a report has them in words and not one by one."""

_NEEDS_A_DEVICE: Flags = {
    "attn_impl": None,
    "moe_permute_fusion": False,
    "moe_enable_deepep": False,
    "apply_dsa_kernel_fusion": False,
    "use_fused_mhc": False,
    "cross_entropy_loss_fusion": False,  # it rounds to bf16 in any dtype, which would be noise
}
"""And half precision."""
_CANNOT_RUN: Flags = {
    # Number formats, and what needs the real size.
    "fp8_format": None,
    "fp8_recipe": "delayed",
    "fp8_param_gather": False,
    "fp4_format": None,
    "fp4_param_gather": False,
    "quant_method": None,
    "quant_bits": None,
    "lora_dtype": None,
    "tp_comm_overlap": False,
    "te_rng_tracker": False,
    "optimizer_cuda_graph": False,
    "optimizer_cpu_offload": False,
    "use_precision_aware_optimizer": False,
    "main_grads_dtype": "fp32",
    "main_params_dtype": "fp32",
    "exp_avg_dtype": "fp32",
    "exp_avg_sq_dtype": "fp32",
    # By design, each of these gives every layout other tokens or other samples.
    "moe_expert_capacity_factor": None,
    "moe_pad_expert_input_to_capacity": False,
    "group_by_length": False,
    "data_sharding": False,
    "streaming": False,
    "sequence_packing_scheduler": None,
    # These talk to an inference engine.
    "multi_turn_scheduler": None,
    "gym_env": None,
    "use_gym_env": None,
    "teacher_model_server": None,
}
_WITHOUT_A_DEVICE = {
    "attention_backend": dict.fromkeys(("flash_2", "flash_3", "flash_4"), "flash"),
    "moe_token_dispatcher_type": {"flex": "alltoall"},
}
_IN_PLACE_OF = {
    "optimizer": {"muon": "adam", "dist_muon": "adam"},
    "router_replay_mode": {"R3": "R2"},
}
_REQUIRED = {"use_megatron_fsdp": False, "bridge_backend": "mcore-bridge"}
LAYOUT_ONLY: Flags = {
    **dict.fromkeys((*EDGE_STAGES, "microbatch_group_size_per_vp_stage", "cp_comm_type")),
    "overlap_param_gather_with_optimizer_step": False,
    "moe_enable_deepep": False,
}
"""What one rank has in place of the layout's values."""


def refuse_what_cannot_be_judged(flags: Flags) -> None:
    for name, wanted in _REQUIRED.items():
        if flags.get(name, wanted) != wanted:
            raise CheckError(
                f"a job with --{name} {flags[name]} cannot be checked. "
                "Compare two of its runs with `mcore-gradfix record` and `diff`"
            )


def on_the_device(options: ScriptOptions) -> Flags:
    dtype = "bfloat16" if options.bf16 else "float32"
    return {"ddp_backend": BACKENDS[options.device], "torch_dtype": dtype, "bf16": options.bf16}


def overrides(
    flags: Flags, layout: Layout, variables: Mapping[str, str], options: ScriptOptions
) -> Flags:
    """Beyond `HOUSEKEEPING`, the layout and the files."""
    new = _CANNOT_RUN | _sizes(flags, layout) | _loss_weights(flags) | _stages(flags)
    has_kernels = options.device != "cpu" and options.bf16
    new |= {} if has_kernels else _NEEDS_A_DEVICE
    for name, replacements in (_IN_PLACE_OF | ({} if has_kernels else _WITHOUT_A_DEVICE)).items():
        new[name] = replacements.get(flags.get(name, ""), flags.get(name))
    if options.device != "cpu" and not options.bf16:
        require_half_precision_for_cp(layout)
        new["attention_backend"] = "auto"  # the others refuse fp32
    if "muon" in flags["optimizer"]:
        new["use_distributed_optimizer"] = False  # as ms-swift has it for Muon
    if flags["adapters"] or flags["mcore_adapter"]:
        new["tuner_type"] = "lora" if flags["tuner_type"] == "full" else flags["tuner_type"]
    if flags["rlhf_type"] == "gkd" and flags["lmbda"] < 1:
        new["lmbda"] = 0.0  # of the two kinds of step, the one that has all of the loss
    if layout.dp > 1 and couples_dp_ranks(flags, variables):
        new |= _without_losses_by_micro_batch(flags, new)
    new |= {name: 0.0 for name in ("vit_lr", "aligner_lr") if flags.get(name) is not None}
    new["external_plugins"] = [p for p in flags["external_plugins"] if not p.endswith(_OURS)]
    return {name: value for name, value in new.items() if name in flags}


def for_updates(flags: Flags) -> Flags:
    """The job's own optimizer, rates and precision, on a short schedule."""
    if flags["lr"] is None:  # the trainer derives it
        flags = flags | {"lr": 1e-5 if flags["tuner_type"] == "full" else 1e-4}
    rates = {
        n: visible(flags[n]) for n in flags if n.split("_")[-1] == "lr" and flags[n] is not None
    }
    dtype = flags["torch_dtype"] or ("float16" if flags["fp16"] else "bfloat16")
    own = ("optimizer", "use_distributed_optimizer", *OF_THE_OPTIMIZERS_MEMORY)
    return (
        rates
        | {name: flags[name] for name in own}
        | {
            "torch_dtype": dtype,
            "bf16": dtype == "bfloat16",
            "fp16": dtype == "float16",
            "train_iters": SCHEDULE,
            "lr_decay_style": "linear",
            "save_safetensors": False,  # a resume reads Megatron's own format
            "merge_lora": None if flags["tuner_type"] != "lora_llm" else True,
            "no_load_optim": False,
        }
    )


def steps_of(flags: Flags) -> int:
    """Megatron overlaps its collectives only from the second step on."""
    return 2 if flags["overlap_grad_reduce"] or flags["overlap_param_gather"] else 1


def couples_dp_ranks(flags: Flags, variables: Mapping[str, str]) -> bool:
    """Whether the loss of a micro-batch takes in the other DP ranks' samples, by design."""
    in_batch = variables.get("INFONCE_USE_BATCH", "1").lower() not in ("0", "false", "no", "off")
    has_kl = flags["calculate_KL"] is not False and flags["loss_type"] != "apo_zero_unpaired"
    return (
        (flags["loss_type"] == "infonce" and in_batch)
        or (flags["rlhf_type"] == "kto" and has_kl)
        or "global_aux_loss" in (flags["moe_router_load_balancing_type"] or ())
    )


def _without_losses_by_micro_batch(flags: Flags, new: Flags) -> Flags:
    """One rank then takes all the DP ranks' micro-batches as one, which changes such a loss."""
    kinds = flags["moe_router_load_balancing_type"] or ["aux_loss"]
    weights = as_list(new["moe_aux_loss_coeff"])
    kept = [0.0 if kind == "aux_loss" else w for kind, w in zip(kinds, weights, strict=False)]
    return {"moe_aux_loss_coeff": kept} if kept != weights else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _sizes(flags: Flags, layout: Layout) -> Flags:
    size = min(flags["micro_batch_size"], 2)
    if size < 1:
        raise CheckError(f"--micro_batch_size must be at least 1, not {size}")
    micro_batches = math.lcm(2, layout.pp if layout.vpp > 1 else 1)
    new: Flags = {}
    if flags["rlhf_type"] in ("grpo", "gkd"):  # a DP rank's samples are dealt out for generation
        ranks = layout.world_size // layout.dp
        micro_batches = math.lcm(micro_batches, ranks // math.gcd(ranks, size))
        new["steps_per_generation"] = min(flags["steps_per_generation"] or 1, 2)
    if flags["rlhf_type"] == "grpo":
        new["num_generations"] = min(flags["num_generations"], 2)
    if (labels := flags["num_labels"] or 0) > MAX_LABELS:
        new["num_labels"] = MAX_LABELS - 1 + labels % 2
    if system := flags["system"]:
        new["system"] = system.removesuffix(".txt")[:_MAX_SYSTEM_PROMPT]
    if flags["recompute_num_layers"]:
        new["recompute_num_layers"] = 1  # a tiny stage may have no more
    if flags.get("mtp_num_layers"):
        new["mtp_num_layers"] = min(flags["mtp_num_layers"], 2)
    if flags.get("mrl_dims"):
        new["mrl_dims"] = {8: 1.0, 16: 1.0}
    return new | {
        "micro_batch_size": size,
        "global_batch_size": size * micro_batches * layout.dp,
        "max_length": _MAX_LENGTH,
        "lora_rank": min(flags["lora_rank"], _FEW),
        "lora_alpha": flags["lora_alpha"] * min(_FEW / max(flags["lora_rank"], 1), 1),
        "new_special_tokens": [
            f"<|new_{n}|>" for n in range(len(flags["new_special_tokens"][:_FEW]))
        ],
    }


def _loss_weights(flags: Flags) -> Flags:
    """An auxiliary loss that the job has is made large enough for its faults to show."""
    new: Flags = {}
    for option in (each for each in declared(ModelOptions) if each.needs and each.name in flags):
        real = flags[option.name]
        raised = [weight and max(weight, option.fallback) for weight in as_list(real)]
        new[option.name] = raised if isinstance(real, list) else raised[0]
    return new


def _stages(flags: Flags) -> Flags:
    new = {name: type(flags[name])() or None for name in OTHER_SPLITS if flags.get(name)}
    first, last = EDGE_STAGES
    if any(flags[name] is not None for name in EDGE_STAGES):
        is_kept = has_uneven_stages(flags)
        short = first if flags[first] is not None else last
        new |= {name: 1 if is_kept and name == short else None for name in EDGE_STAGES}
    return new | {"microbatch_group_size_per_vp_stage": None}


def has_uneven_stages(flags: Flags) -> bool:
    """Whether the shrunk pipeline has. It then has two stages, and one of them a single layer."""
    is_given = any(flags[name] is not None for name in EDGE_STAGES)
    return is_given and (flags["virtual_pipeline_model_parallel_size"] or 1) == 1
