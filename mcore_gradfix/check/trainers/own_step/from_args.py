"""From a run that ms-swift saved to the options of our own step."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from ....patching.introspection import installed_version
from ....patching.releases import is_older
from ...errors import CheckError
from ...inputs.layout import AXES, EDGE_STAGES, edge_stages
from ...inputs.saved_run import SavedRun
from ...options import UNSET, Option
from ...results import UnjudgedSetting
from ..megatron.unjudged import of_swifts_flags, of_swifts_optimizer

_TYPES = {bool: (bool,), int: (int,), float: (float, int), str: (str, list)}
# They have no flag, but choose a path that gradients take. The Megatron config has the same names.
_CONFIG = (
    "apply_rope_fusion",
    "calculate_per_token_loss",
    "dsa_indexer_use_sparse_loss",
    "gradient_accumulation_fusion",
    "linear_decoupled_in_proj",
    "moe_grouped_gemm",
    "moe_router_dtype",
    "moe_router_load_balancing_type",
    "moe_shared_expert_overlap",
    "moe_token_dispatcher_type",
    "mtp_decoder_input_detach",
    "mtp_loss_scaling_factor",
    "mtp_shared_weights",
    "perform_initialization",
    "recompute_method",
    "recompute_modules",
)
# With any other value, the job is not the kind that a check runs.
_REQUIRED = {
    "use_megatron_fsdp": False,
    "task_type": "causal_lm",
    "bridge_backend": "mcore-bridge",
    "cp_partition_mode": "zigzag",
}
_NOT_RUN = (
    "fp4_format",
    "fp8_format",
    "freeze_parameters",
    "freeze_parameters_ratio",
    "freeze_parameters_regex",
    "moe_enable_deepep",
    "optimizer_cpu_offload",
    "overlap_param_gather",
    "tp_comm_overlap",
    "use_precision_aware_optimizer",
)
# They change what is computed, and only the trainer runs them.
_OF_THE_TRAINER = (
    "enable_dft_loss",
    "megatron_extra_kwargs",
    "mlp_padding_free",
    "rlhf_type",
    "rope_scaling",
    "trainable_parameters",
    "trainable_parameters_regex",
)


def needs_the_trainer(content: Mapping[str, Any]) -> bool:
    """Whether our own step would leave out something that decides the job's gradients."""
    has_other = any(content.get(key) not in (None, wanted) for key, wanted in _REQUIRED.items())
    return has_other or bool(_only_in_the_trainer(content))


def _only_in_the_trainer(content: Mapping[str, Any]) -> list[str]:
    found = [key for key in _OF_THE_TRAINER if content.get(key)]
    if (content.get("tuner_type") or "full") != "full":
        found += ["lora_bias"] * (content.get("lora_bias") not in (None, "none"))
        if not is_older(installed_version("peft") or "0", "0.19"):  # see `lora_options`
            found += [key for key in ("lora_dropout", "use_rslora") if content.get(key)]
    is_frozen = (content.get(key) is not False for key in ("freeze_vit", "freeze_aligner"))
    return found + ["trained tower"] * bool(content.get("is_multimodal") and not all(is_frozen))


def sizes_and_options(
    args: SavedRun, declared: Iterable[Option]
) -> tuple[dict[str, Any], dict[str, Any]]:
    command = f"mcore-gradfix check -- {shlex.quote(str(args.path))}"
    for key, wanted in _REQUIRED.items():
        if args.values.get(key) not in (None, wanted):
            raise CheckError(
                f"a job with {key}={args.values[key]!r:.60} cannot be checked with our own step. "
                f"With ms-swift installed, try: {command}"
            )

    layout = {axis: size for axis, key in AXES.items() if (size := args.get(key, int)) is not None}
    layout["sp"] = bool(args.get("sequence_parallel", bool)) and layout.get("tp", 1) > 1
    values = {each.name: _read(args, each) for each in declared if each.is_setting}
    options = {name: value for name, value in values.items() if value is not UNSET}
    options["edge_stages"] = edge_stages(
        {**args.values, **{k: args.get(k, int) for k in EDGE_STAGES}}
    )
    options["config"], options["left_out"] = _config(args), _left_out(args)
    options["unjudged"] = [*of_swifts_flags(args.values), *of_swifts_optimizer(args.values)]
    if keys := _only_in_the_trainer(args.values):
        how = f"where ms-swift is installed, run its own trainer: {command}"
        options["unjudged"].append(UnjudgedSetting(f"the job's {', '.join(keys)}", how))
    return layout, options


def _read(args: SavedRun, option: Option) -> Any:
    if callable(option.from_args):
        return option.from_args(args, option)
    types = _TYPES[option.flag.get("type", str) if option.flag else bool]
    value = args.get(option.key, *types) if option.from_args else None
    return UNSET if value in (None, []) else option.parse(value)


def _has_lora(args: SavedRun) -> bool:
    tuner = args.get("tuner_type", str) or "full"
    if tuner not in ("full", "lora", "lora_llm"):
        raise CheckError(f"a job with tuner_type={tuner!r:.60} cannot be checked")
    return tuner != "full"


def lora_targets(args: SavedRun, _: Option) -> Any:
    if not _has_lora(args):
        return UNSET
    return args.get("target_regex", str) or args.get("target_modules", list, str) or True


def only_with_lora(args: SavedRun, option: Option) -> Any:
    return (_has_lora(args) and args.get(option.key, list)) or UNSET


def loss_weight(args: SavedRun, option: Option) -> Any:
    """A loss that the job has is made large enough to see. One that it lacks stays off."""
    real = args.values.get(option.key, UNSET)
    if isinstance(real, list):
        return [option.fallback if each else each for each in real]
    if not real:  # ms-swift writes null too
        return None if option.key == "moe_z_loss_coeff" else 0.0
    return UNSET


def _config(args: SavedRun) -> dict[str, Any]:
    config = {key: args.values[key] for key in _CONFIG if args.values.get(key) not in (None, [])}
    if config.get("moe_token_dispatcher_type") == "flex":
        del config["moe_token_dispatcher_type"]
    if args.values.get("recompute_num_layers"):
        config["recompute_num_layers"] = 1  # a tiny stage may have no more
    if args.values.get("rlhf_type"):  # the setting is for its own loss, which is not the one run
        config.pop("calculate_per_token_loss", None)
    return config


def _left_out(args: SavedRun) -> list[str]:
    found = [key for key in _NOT_RUN if args.values.get(key)]
    found += ["optimizer"] * (args.values.get("optimizer") == "sgd")
    if args.values.get("moe_token_dispatcher_type") == "flex":
        found.append("moe_token_dispatcher_type")
    return [f"the job's {', '.join(found)}"] if found else []
